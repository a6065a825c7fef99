"""Ask about pictures, clips, recordings and documents, in a line."""

import atexit
import os
import threading
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, Self, TypeVar, overload

from PIL import Image
from pydantic import BaseModel, ValidationError

from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.grounding import Grounding
from core.conversation.loop import ToolLoop
from core.conversation.pending import PendingTurn
from core.conversation.sight import BorrowedEyes
from core.engine.base import Reply, Stream
from core.engine.manager import ModelManager
from core.media.documents import contents_of
from core.media.notation import named_file
from core.models.placement import release_memory
from core.projects.service import Projects
from core.projects.store import Project
from core.request.errors import LoadError, MullError, RequestError, SettingError
from core.request.events import Answer, Reasoning, Usage, silent
from core.request.groups import DEFAULT_THINKING_BUDGET, GROUPS, SETTINGS, Structure, Thinking
from core.request.request import LOCAL, Attachment, Request, as_attachment
from core.request.sources import Check
from core.speech.listener import Transcripts, in_home
from core.system.logs import log
from core.system.settings import ModelSettings

_lock = threading.Lock()
_managers: list[ModelManager] = []  # none, or one


def manager_for(model: str | None) -> ModelManager:
    """Without a name, it is the model that is loaded, or else the one that `mull` would start with."""
    with _lock:
        if not _managers or model not in (None, _managers[0].status.source):
            manager = ModelManager(ModelSettings(model=model) if model else ModelSettings())
            _close()  # first, since both may not fit in memory
            manager.load()
            if manager.status.error:
                raise LoadError(manager.status.error)
            for notice in manager.status.notices:
                log.warning(notice)
            _managers.append(manager)
        return _managers[0]


def unload() -> None:
    """Frees the model's memory. The next question loads it again."""
    with _lock:
        _close()


def _close() -> None:
    _without_a_model.cache_clear()
    if _managers:
        _managers.pop().close()
        release_memory()


atexit.register(unload)


Media = str | os.PathLike[str] | bytes | Image.Image | Attachment
"""Text here is a file's path, which may end in a choice such as `#pages=8`."""
Model = str | os.PathLike[str] | None
T = TypeVar("T", bound=BaseModel)


class Response(str):
    """The answer, with what else is known of it."""

    thought: str
    usage: Usage
    notes: tuple[str, ...]
    reason: str
    """`length`, if the answer was cut off."""
    checks: tuple[tuple[str, Check], ...] = ()
    """In a project: each citation, quotation and figure, with whether it was `found`, and its `source`."""

    @classmethod
    def of(cls, reply: Reply) -> Self:
        response = cls(reply.answer)
        response.thought = reply.reasoning
        response.usage = reply.finished.usage
        response.notes = reply.finished.notes
        response.reason = reply.finished.reason
        return response


class Chat:
    """A chat that remembers. When the context is full, its oldest turns are left out.

    `settings` are those of the API, such as `temperature=0` or `max_tokens=200`.
    """

    def __init__(
        self,
        model: Model = None,
        *,
        system: str = "",
        think: bool = True,
        look_again: bool = False,
        project: str = "",
        **settings: Any,
    ) -> None:
        self._project = project
        self._model = None if model is None else os.fspath(model)
        self._earlier: list[Exchange] = []
        groups = _grouped(settings)
        thinking = groups["thinking"].over(
            Thinking(enable_thinking=think, reasoning_budget_tokens=DEFAULT_THINKING_BUDGET)
        )
        self._options = TurnOptions(
            system=system,
            think=thinking.enable_thinking,
            thinking_budget=thinking.reasoning_budget_tokens,
            settings=Request(**groups),
            look_again=look_again,
        )

    @overload
    def ask(self, question: str, *media: Media, output: None = None) -> Response: ...

    @overload
    def ask(self, question: str, *media: Media, output: type[T]) -> T: ...

    def ask(self, question: str, *media: Media, output: type[T] | None = None) -> Response | T:
        """With a Pydantic class as `output`, the answer is bound to its schema, and comes as one of it."""
        options = self._options
        if output:
            structure = Structure(json_schema=output.model_json_schema())
            options = replace(options, settings=replace(options.settings, structure=structure))
        loop = self._start(question, media, options)
        try:
            response = Response.of(loop.result())
            response.checks = tuple(loop.reply.checks)
        finally:
            loop.stop()
        answer = _typed(response, output) if output else response
        self._earlier.append(loop.exchange)
        return answer

    def stream(self, question: str, *media: Media) -> Iterator[Reasoning | Answer]:
        """Yields the pieces of the thought and of the answer, each with its `text`. Leaving the loop ends the reply."""
        loop = self._start(question, media, self._options)
        try:
            for step in loop:
                if isinstance(step, Stream):
                    yield from (event for event in step if isinstance(event, Reasoning | Answer))
            loop.result()
        finally:
            loop.stop()
        self._earlier.append(loop.exchange)

    def _start(self, question: str, media: Sequence[Media], options: TurnOptions) -> ToolLoop:
        if not isinstance(question, str):
            raise RequestError('The question goes first, as text: write ask("What is this?", picture).')
        files = [named_file(item) if isinstance(item, str | os.PathLike) else as_attachment(item) for item in media]
        for file in files:
            contents_of(file)  # a wrong file shows before the wait for a model
        if self._project:
            Projects(_without_a_model()).named(LOCAL, self._project)  # and so does a wrong name
        manager = manager_for(self._model)
        transcripts = Transcripts(manager.listener, hears_clips=not manager.settings.no_listening, folder_for=in_home)
        pending = PendingTurn(options, self._earlier, Exchange(question, files), transcripts).made_ready(silent)
        if self._project:
            pending = replace(pending, project=partial(Grounding, *_up_to_date(manager, self._project)))
        eyes = BorrowedEyes(manager.eyes, options.settings, manager.status.source)
        return replace(pending, eyes=eyes).start(manager.engine).begin()


@overload
def ask(question: str, *media: Media, model: Model = None, output: None = None, **settings: Any) -> Response: ...


@overload
def ask(question: str, *media: Media, model: Model = None, output: type[T], **settings: Any) -> T: ...


def ask(question: str, *media: Media, model: Model = None, output: Any = None, **settings: Any) -> Any:
    """Asks one question. The model stays loaded for the next. The other arguments are those of `Chat`."""
    return Chat(model, **settings).ask(question, *media, output=output)


def stream(question: str, *media: Media, model: Model = None, **settings: Any) -> Iterator[Reasoning | Answer]:
    """The same, as it is written."""
    return Chat(model, **settings).stream(question, *media)


def search(project: str, query: str, limit: int = 10) -> list[dict[str, Any]]:
    """The best passages of a project, each with its `path` and `text`, and any `page` or `seconds`."""
    projects, found = _up_to_date(_managers[0] if _managers else _without_a_model(), project)
    results = projects.search(found, query, limit)
    for note in results.notes:
        log.warning(note)
    return [hit.as_json() for hit in results.hits]


@cache
def _without_a_model() -> ModelManager:
    return ModelManager(ModelSettings())


def _up_to_date(manager: ModelManager, name: str) -> tuple[Projects, Project]:
    projects = Projects(manager)
    return projects, projects.refreshed(projects.named(LOCAL, name))


def _grouped(settings: dict[str, Any]) -> dict[str, Any]:
    for name in settings:
        if name not in SETTINGS:
            raise SettingError(name, "there is no such setting.")
        if SETTINGS[name] in ("returns", "choices") or name in (
            "loop_watch",
            "end_think_token_ids",
            "reasoning_format",
        ):
            raise SettingError(name, "it needs a `Request` of your own: see `mull.load`.")
    try:
        return {
            key: group(**{name: value for name, value in settings.items() if SETTINGS[name] == key})
            for key, group in GROUPS.items()
        }
    except ValidationError as error:
        problem = error.errors()[0]
        raise SettingError(str(problem["loc"][0]), f"{problem['msg']}.") from error


def _typed(response: Response, output: type[T]) -> T:
    if response.reason == "length":
        raise MullError(f"The answer was cut off before it was a whole {output.__name__}: raise max_tokens.")
    return output.model_validate_json(response)
