"""A model that cannot see borrows the toy's eyes."""

from contextlib import closing
from dataclasses import replace

import pytest

from core.conversation.exchange import TurnOptions
from core.conversation.service import ChatService, Visit
from core.engine.eyes import DESCRIBE
from core.request.request import Attachment
from core.sharing.policy import Policy
from tests.support.calling import answer, encoded
from tests.support.models import SMOLLM, SMOLVLM, fetched
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import ANSWERS, MEDIA
from ui.chat.transcript import placed, reply_rows

ROW = next(row for row in ANSWERS if "image" in row and "picture_tokens" not in row)
ASKED = f"<parameter=question>\n{ROW['question']}\n</parameter>"
LOOK = f"a</think><tool_call>\n<function=look>\n{ASKED}\n</function>\n</tool_call>"


@pytest.fixture
def blind(loaded, script, monkeypatch):
    """Its `prompts` are those that it has been given."""
    monkeypatch.setenv("MULL_VISION_MODEL", "demo")
    prompts = replace(loaded.prompts, processor=None)
    with closing(manager_of(replace(loaded, model=script, prompts=prompts, identity="blind", name="blind"))) as manager:
        engine, manager.prompts = manager.engine, []
        streams = engine.streams
        engine.streams = lambda request: manager.prompts.append(engine.prompt_text(request, "")) or streams(request)
        yield manager


def test_the_look_is_shown_kept_for_later_turns_and_can_be_repeated(blind, script, tmp_path):
    with closing(ChatService(blind, tmp_path, Policy())) as service:

        def asked(question, *files):
            service.ask(visit, TurnOptions(), question, files)
            eventually(lambda: service.replies.of(visit.chat) is None)
            return service.chat(visit).branch[-1].reply

        visit = Visit("")
        script.say("a</think>Fine.")
        first = asked(ROW["question"], Attachment.from_path(MEDIA / ROW["image"]))
        assert [seen.question for seen in first.seen] == [DESCRIBE, ROW["question"]] and not first.error
        assert first.seen[1].text == ROW["answer"] and ROW["answer"] in blind.prompts[0]
        pane = reply_rows(placed(service.chat(visit), lambda turn: service.attachments(visit, turn), 0)[0])[0]
        assert "demo looked at" in pane["metadata"]["title"] and ROW["answer"] in pane["content"]
        script.say(LOOK, then=["b</think>Sure."])
        second = asked("Really?")
        assert ROW["answer"] in blind.prompts[1] and (second.seen, second.notes, second.answer) == ((), (), "Sure.")
        assert [part.text for part in second.parts if part.kind == "result"] == [ROW["answer"]]
        assert not any(slot.leases for slot in blind.pool.slots)


def test_the_api_borrows_them_too_and_says_so(blind, script):
    script.say("a</think>Fine.")
    content = [{"type": "image_url", "image_url": encoded(ROW["image"])}, {"type": "text", "text": ROW["question"]}]
    with served(blind) as address:
        reply = answer(address, "/v1/chat/completions", messages=[{"role": "user", "content": content}])
    assert ROW["answer"] in blind.prompts[0] and reply["notes"] == ["This model cannot see, so demo looked for it."]


@pytest.mark.download
def test_by_default_a_model_on_this_machine_looks(monkeypatch):
    import mull
    from ui.chat.page import FOLDER

    monkeypatch.delenv("MULL_VISION_MODEL")
    monkeypatch.setenv("MULL_ALLOW_MODEL", SMOLVLM)
    fetched(SMOLVLM), fetched(SMOLLM)
    try:
        assert (
            "cat" in mull.ask("What animal is in the picture?", FOLDER / "cat.jpg", model=SMOLLM, temperature=0).lower()
        )
    finally:
        mull.unload()
