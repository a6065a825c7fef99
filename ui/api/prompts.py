"""llama.cpp's forms of a raw prompt, which include OpenAI's."""

from typing import Annotated, Any

from pydantic import AliasChoices, BaseModel, Field, StrictInt

from core.media.urls import UrlReader
from core.request.errors import SettingError
from core.request.request import RawPrompt
from ui.api.wire import Many

MARKER = "<__media__>"
MAX_PROMPTS = 128


class WithMedia(BaseModel):
    prompt_string: str = Field(validation_alias=AliasChoices("prompt_string", "prompt"))
    multimodal_data: Many[str] | None = None


Mixed = Many[StrictInt | str]
Prompts = str | WithMedia | Annotated[Many[StrictInt | str | Mixed | WithMedia], Field(min_length=1)]


def read_prompts(given: Prompts, urls: UrlReader, name: str, most: int = MAX_PROMPTS) -> list[RawPrompt]:
    """A list with a number directly in it is one prompt; any other list is several."""
    each: list[Any] = given if isinstance(given, list) and not any(isinstance(x, int) for x in given) else [given]
    if len(each) > most:
        raise SettingError(name, f"there are {len(each):,}: send at most {most:,} at once.")
    return [_read(prompt, urls, name if len(each) == 1 else f"{name}.{at}") for at, prompt in enumerate(each)]


def _read(prompt: Any, urls: UrlReader, name: str) -> RawPrompt:
    if isinstance(prompt, WithMedia):
        return with_media(prompt.prompt_string, prompt.multimodal_data or [], urls, f"{name}.multimodal_data")
    parts = [prompt] if isinstance(prompt, str) else prompt
    if not all(isinstance(part, int | str) for part in parts):
        raise SettingError(name, "a list with token ids is one prompt, so it may hold only ids and texts.")
    if all(part == "" for part in parts):
        raise SettingError(name, "it is empty: send some text.")
    return parts


def with_media(text: str, files: list[str], urls: UrlReader, name: str) -> RawPrompt:
    """Each marker takes the next file."""
    first, *rest = text.split(MARKER)
    if len(rest) != len(files):
        raise SettingError(name, f"there are {len(files)} files and {len(rest)} {MARKER} markers: send one for each.")
    attachments = [urls.read(file, f"{name}.{at}") for at, file in enumerate(files)]
    return [first, *(part for pair in zip(attachments, rest, strict=True) for part in pair)]
