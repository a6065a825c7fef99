"""Looking again: the model zooms, watches, reads and searches in the chat's own files."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

from core import Attachment, Detail, Message, Request, Speed
from core.chats.records import Result
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.pending import PendingTurn
from core.engine.local import LocalEngine
from core.request.request import ToolUse
from core.request.speech import Line, Speech
from core.speech.listener import Listener, Transcripts
from core.system.settings import ModelSettings
from tests.support.calling import WEATHER
from tests.support.clips import lecture, write_show
from tests.support.pdfs import write_pdf
from tests.support.tooling import DONE, calling
from tests.support.toy import DOCUMENTS, GREEDY

OPTIONS = TurnOptions(look_again=True, settings=Request(detail=Detail(picture_tokens=384, video_tokens=300)))


@pytest.fixture
def run(loaded, script, monkeypatch):
    """Within a small context. Returns the reply's results, and the pixels that the last step was fed."""
    fed = []
    monkeypatch.setattr(script, "look", lambda media: fed.append(media.inputs[0]) or ())

    def run(file, *steps):
        script.say(steps[0], then=[*steps[1:], DONE])
        transcripts = Transcripts(Listener(ModelSettings()))
        loop = PendingTurn(OPTIONS, [], Exchange("Well?", [file]), transcripts).start(engine).begin()
        assert loop.result().answer == "Done."
        return [part for part in loop.reply.parts if isinstance(part, Result)], fed

    small = replace(loaded, model=script, identity="scripted", context=8000)
    with closing(LocalEngine(small, ModelSettings())) as engine:
        yield run


def zoom(box, index=0):
    return calling("image_zoom_in_tool", bbox_2d=box, label="it", img_idx=index)


def test_a_zoom_into_twelve_megapixels_gives_pixels_that_the_first_look_could_not_hold(run, tmp_path):
    upright = np.full((3200, 4000, 3), 127, np.uint8)
    upright[1600:1920, 2000:2320] = np.random.default_rng(0).integers(0, 2, (320, 320, 1)) * 255
    exif = Image.Exif()
    exif[274] = 6  # as a phone that was held sideways stores it
    Image.fromarray(upright).rotate(90, expand=True).save(tmp_path / "a.png", exif=exif, compress_level=1)
    results, fed = run(Attachment.from_path(tmp_path / "a.png"), zoom([500, 500, 580, 600]), zoom([0, 0, 500, 500], 1))
    first_look, zoomed, _ = fed[-3:]
    assert (zoomed == upright[1600:1920, 2000:2320]).all()
    assert abs(first_look.astype(int) - 127).max() < 100  # no pixel of it is black or white
    assert results[1].files[0].region == (2000, 1600, 2160, 1760)


def test_a_page_of_a_pdf_can_be_zoomed_and_a_wrong_call_is_explained(run):
    file = Attachment(DOCUMENTS / "chromium.pdf", "a.pdf", pages=(2,))
    steps = (
        zoom([0, 0, 500, 100]),
        zoom([0, 0, 9, 9], 5),
        zoom([9, 0, 0, 2000]),
        zoom("left"),
        calling("read_pages", pages=1),
    )
    results, fed = run(file, *steps)
    assert (results[0].files[0].pages, fed[-1].shape[1] // fed[-1].shape[0]) == ((2,), 4)
    wanted = [
        "There is no image 5: there are 2",
        "bbox_2d must be",
        "bbox_2d: Input should be",
        "Choose among page 2 of",
    ]
    assert [result.text[: len(start)] for result, start in zip(results[1:], wanted, strict=True)] == wanted


def test_three_hundred_pages_are_searched_and_read_in_a_small_context(run, script, tmp_path):
    pages = ["Hello there, my friend.\n" * 20] * 300
    pages[216] = "The gate code is 4721, my friend."
    file = Attachment.from_path(write_pdf(tmp_path / "a.pdf", *pages))
    reading = [calling("read_pages", pages=f"{first}-300") for first in (1, 50, 100, 217)]
    results, _ = run(file, calling("search_files", words="friend Gate"), *reading)
    assert "300 can be had only with search_files and read_pages" in script.prompt(0)
    assert "4721" not in script.prompt(0)
    assert results[0].text.startswith("a.pdf, page 217: The gate code is 4721")
    assert results[1].text.startswith("There was no room for pages")
    assert "page 217 of 300\nThe gate code" in script.prompt() and "left out, to make room" in script.prompt()


def test_an_hour_is_searched_and_watched_in_a_small_context(run, script, tmp_path):
    lines = [Line(5 * n, 5 * n + 4, "The kettle!" if n == 447 else "Hello there, my friend.") for n in range(720)]
    path = write_show(tmp_path / "a.mp4", lecture, 3600, rate=1, key_every=10)
    clip = Attachment(path, "a.mp4", speech=Speech(tuple(lines)))
    results, _ = run(clip, calling("search_files", words="kettle"), calling("watch_clip", start="37:14", end=2238))
    assert "kettle!" not in script.prompt(0) and results[0].text == "a.mp4, 37:15: The kettle!"
    assert "<2234.5 seconds>" in script.prompt() and "[37:15] The kettle!" in script.prompt()


@pytest.mark.parametrize("no_speculation", [True, False])
def test_the_step_after_a_call_reads_only_its_result(engine, no_speculation):
    def ask(*messages, **speed):
        speed = Speed(no_speculation=no_speculation, **speed)
        request = Request(messages, GREEDY, tools=[WEATHER], speed=speed, owner=str(no_speculation))
        return engine.stream(request).result()

    question = Message("user", "Weather in Oslo for 2 days?")
    first = ask(question)
    (call,) = first.tool_calls
    chat = (
        question,
        Message("assistant", "", first.reasoning, [ToolUse(call.name, call.arguments)]),
        Message("tool", "rain"),
    )
    warm, cold = ask(*chat), ask(*chat, cache_prompt=False)
    usage = first.finished.usage
    assert warm.finished.usage.cached_tokens == usage.prompt_tokens + usage.completion_tokens - 1
    assert (warm.reasoning, warm.answer) == (cold.reasoning, cold.answer)
