"""What Mull remembers besides chats, in `MULL_HOME/preferences.json`. A new field needs a default."""

from pydantic import BaseModel

from core.request.errors import MullError
from core.system.files import JsonFile
from core.system.logs import log


class Person(BaseModel, extra="allow"):
    settings: dict[str, str | bool | int | float | None] = {}  # those of the page that were changed
    prompts: dict[str, str] = {}  # system prompts by name
    allowed_tools: list[str] = []  # that run without asking


class Preferences(BaseModel, extra="allow", protected_namespaces=()):
    model: str | None = None
    context: int | None = None  # as it was set in the page
    folders: list[str] = []  # where the user keeps models
    people: dict[str, Person] = {}  # by owner


_FILE = JsonFile("preferences.json", Preferences, "nothing is remembered", replaceable=True)
changing_preferences = _FILE.changing


def read_preferences() -> Preferences:
    try:
        return _FILE.read()
    except MullError as error:
        log.warning(error)
        return Preferences()
