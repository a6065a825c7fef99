"""Which turns of a chat enter its prompt."""

from contextlib import closing
from dataclasses import replace

import pytest

from core import Attachment, Request
from core.chats.records import SavedReply
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.history import fit_history
from core.engine.fitting import turns_to_leave_out
from core.engine.local import LocalEngine
from core.system.settings import ModelSettings
from tests.support.toy import MEDIA, user


@pytest.fixture
def blind(loaded):
    small = replace(loaded, context=1000, prompts=replace(loaded.prompts, processor=None))
    with closing(LocalEngine(small, ModelSettings())) as engine:
        yield engine


@pytest.mark.parametrize(
    ("sizes", "already", "left_out"),
    [
        ([200, 200, 200], 0, 0),
        ([200, 200, 200, 200], 0, 3),
        ([200, 200, 200, 200, 200], 3, 3),
        ([20, 20, 20], 2, 0),  # they have shrunk
        ([100, 780], 0, 1),  # the turn before the question stays if it can
        ([100, 950], 0, 2),
    ],
)
def test_turns_leave_in_large_steps(blind, sizes, already, left_out):
    def without(turns):
        return Request([user("7" * size) for size in [*sizes[turns:], 10]])

    assert turns_to_leave_out(blind, without, already, len(sizes)) == left_out


def test_a_text_model_can_go_on_in_a_chat_with_pictures(blind):
    earlier = Exchange("See?", [Attachment.from_path(MEDIA / "red-top.png")], SavedReply(answer="Yes.", context=99))
    history = fit_history(blind, TurnOptions(), [earlier], Exchange("Hello"))
    request = TurnOptions().request(blind.info, history.messages, Exchange("Hello"))
    assert "See?" in blind.prompt_text(request, "") and "not shown" in history.notes[0]
