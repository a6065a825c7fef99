"""`import mull`."""

from typing import Literal

import pytest
from PIL import Image
from pydantic import BaseModel

import core
import mull
from mull.chat import manager_for
from tests.support.toy import GREEDY, MEDIA

RED = MEDIA / "red-top.png"
DESCRIBE = "Describe the picture."


@pytest.fixture(scope="module", autouse=True)
def _unloaded_afterwards():
    yield
    mull.unload()


@pytest.mark.parametrize(
    "make",
    [str, lambda path: path, lambda path: path.read_bytes(), Image.open, lambda path: Image.open(path).convert("CMYK")],
)
def test_a_picture_may_be_a_path_bytes_or_from_pillow(make):
    answer = mull.ask(DESCRIBE, make(RED), model="demo")
    assert isinstance(answer, str) and answer == "A red shape at the top."
    assert answer.thought and answer.usage.completion_tokens > 5


def test_a_pillow_picture_is_turned_upright():
    assert mull.ask(DESCRIBE, Image.open(MEDIA / "green-top-exif.jpg"), model="demo") == "A green shape at the top."


def test_the_model_stays_loaded_and_settings_have_their_effect():
    engine = manager_for("demo").engine
    cut = mull.ask("Hello", think=False, max_tokens=2)
    assert (cut, cut.thought, cut.reason) == ("Hello!", "", "length") and manager_for("demo").engine is engine
    for wrong in ({"temprature": 1}, {"temperature": -1}, {"n": 2}):
        with pytest.raises(mull.RequestError, match=next(iter(wrong))):
            mull.ask("Hello", **wrong)


def test_output_is_typed():
    class Shape(BaseModel):
        colour: Literal["red", "blue"]

    assert mull.ask(DESCRIBE, RED, model="demo", output=Shape).colour in ("red", "blue")
    with pytest.raises(mull.MullError, match="cut off before it was a whole Shape"):
        mull.ask(DESCRIBE, RED, output=Shape, think=False, max_tokens=2)


def test_a_chat_remembers_what_was_streamed():
    chat = mull.Chat("demo")
    pieces = list(chat.stream("My name is Ada."))
    assert isinstance(pieces[0], mull.Reasoning) and isinstance(pieces[-1], mull.Answer)
    assert "Ada" in chat.ask("What is my name?")


def test_a_message_takes_a_path_or_a_pillow_picture_and_refuses_any_other_type(engine):
    for picture in (RED, Image.open(RED)):
        request = core.Request([core.Message("user", [picture, DESCRIBE])], GREEDY)
        assert engine.stream(request).result().answer == "A red shape at the top."
    for wrong in ([5], None, {"type": "text"}, [{"type": "text"}]):
        with pytest.raises(core.RequestError, match="A message cannot hold"):
            core.Message("user", wrong)
    assert set(core.__all__) < set(mull.__all__) and mull.Request is core.Request
