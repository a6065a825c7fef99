"""A turn from the question to the parts of its reply, and back into a prompt."""

import html
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import replace

import pytest

from core import Attachment, Message, Request, Speed, ToolUse
from core.chats.archive import as_markdown, read_archive, write_archive
from core.chats.records import LOST, Call, File, Result, SavedReply, Text, Thought
from core.chats.store import ChatStore
from core.conversation.exchange import Exchange, TurnOptions, thinking_switch
from core.conversation.loop import start_turn
from core.conversation.service import ChatService, Visit
from core.request.errors import RequestError
from core.sharing.policy import Policy
from tests.support.calling import WEATHER
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of
from tests.support.toy import GREEDY, MEDIA
from ui.chat.transcript import placed, reply_rows

RED = Attachment.from_path(MEDIA / "red-top.png")
PARTS = (
    Thought(text="I should look.", seconds=1.5),
    Call(id="a", name="zoom", arguments={"label": "<b>top</b>"}),
    Call(id="b", name="erase"),
    Result(id="b", outcome="refused", text="Not allowed."),
    Result(id="a", text="A quokka.", files=(File(name="crop.png", digest=RED.digest),)),
    Thought(text="Now I know."),
    Text(text="It is red."),
)


def whole(engine, options, last, history=()):
    turn = start_turn(engine, options, history, last, last.reply)
    turn.stream.wait()
    return turn


def test_a_call_becomes_a_part_and_its_result_is_used(engine):
    options = TurnOptions(settings=Request(sampling=GREEDY, tools=[WEATHER]))
    question = "Weather in Oslo for 2 days?"
    turn = whole(engine, options, Exchange(question))
    thought, call = turn.reply.parts
    assert (thought.kind, call.name, call.arguments["city"]) == ("thought", "get_weather", "Oslo")
    assert turn.reply.parts[1].id == call.id != whole(engine, options, Exchange(question)).reply.parts[1].id

    so_far = (thought, call, Result(id=call.id, text="rain"))
    reply = whole(engine, options, Exchange(question, reply=SavedReply(parts=so_far))).reply
    assert reply.parts[:3] == so_far and reply.parts[-1].kind == "text" and "rain" in reply.answer.lower()


def test_a_continued_reply_grows_its_last_text(scripted_engine, script):
    script.say(" Yes.")
    begun = SavedReply(parts=PARTS, tokens=7)
    reply = whole(scripted_engine, TurnOptions(), Exchange("Well?", reply=begun)).reply
    assert reply.parts == (*PARTS[:-1], Text(text="It is red. Yes.")) and reply.tokens > 7


def test_results_reach_the_prompt_in_the_order_of_their_calls_with_their_pictures(engine):
    earlier = Exchange("Look.", reply=SavedReply(parts=PARTS), result_files={RED.digest: RED})
    text = engine.prompt_text(TurnOptions().request(engine.info, earlier.messages(), Exchange("Thanks")), "[picture]")
    order = ["zoom", "erase", "[picture]A quokka.", "Not allowed.", "It is red.", "Thanks"]
    assert sorted(order, key=text.index) == order


def test_results_without_ids_pair_in_order_and_an_open_call_goes_last(engine):
    calls = [ToolUse("first", {}, "1"), ToolUse("second", {}, "2"), ToolUse("third", {}, "3")]
    results = [Message("tool", "of third", tool_call_id="3"), Message("tool", "of first")]
    text = engine.prompt_text(Request([Message("user", "Go"), Message("assistant", "", None, calls), *results]), "")
    order = ["=first", "=third", "=second", "of first", "of third"]
    assert sorted(order, key=text.index) == order


@pytest.mark.parametrize(
    ("wanted", "has_switch", "sent"),
    [(True, True, True), (True, False, None), (False, True, False), (False, False, False)],
)
def test_thinking_is_asked_for_only_where_there_is_a_switch(engine, wanted, has_switch, sent):
    assert thinking_switch(wanted, replace(engine.info, switches_thinking=has_switch)) is sent


@pytest.fixture
def store(tmp_path):
    with closing(ChatStore(tmp_path / "chats")) as store:
        turn = store.add("ada", "a", None, "Look.", [])
        store.files.add(RED)
        store.save(turn.model_copy(update={"reply": SavedReply(state="stop", parts=PARTS)}))
        yield store


def test_parts_are_kept_found_and_exported_and_a_results_file_lives_as_long_as_its_chat(store, tmp_path):
    chat = store.chat("ada", "a")
    assert chat.turns[0].reply.parts == PARTS and [found.id for found in store.listed("ada", "quokka")] == ["a"]
    assert store.holds("ada", RED.digest) and not store.holds("ben", RED.digest)
    markdown = as_markdown(chat)
    order = [
        "> I should look.",
        '    zoom {"label"',
        "Result (refused)",
        "Attached: crop.png",
        "> Now I know.",
        "is red",
    ]
    assert sorted(order, key=markdown.index) == order

    write_archive(store, chat, tmp_path / "a.zip")
    store.drop_unused([RED.digest])
    assert store.files.path(RED.digest).exists()
    store.set_deleted("ada", "a", deleted=True)
    store.purge(float("inf"))
    assert not store.files.path(RED.digest).exists()
    assert store.chat("ben", read_archive(store, "ben", tmp_path / "a.zip")).turns[0].reply.parts == PARTS
    assert store.holds("ben", RED.digest) and store.files.path(RED.digest).exists()


def test_an_export_gives_no_way_to_a_results_file_that_it_does_not_bring(store, tmp_path):
    store.files.remove(RED.digest)
    write_archive(store, store.chat("ada", "a"), tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        assert archive.namelist() == ["chat.json"]
    (file,) = store.chat("ben", read_archive(store, "ben", tmp_path / "a.zip")).turns[0].reply.files
    assert (file.name, file.digest) == ("crop.png", LOST) and not store.holds("ben", RED.digest)


def test_the_page_shows_each_part_in_order_and_as_text(store):
    (place,) = placed(store.chat("ada", "a"), lambda _: [], 0)
    rows = reply_rows(place)
    titles = [html.unescape(row["metadata"]["title"]) for row in rows[:4]]
    assert titles == ["Thought for 1.5 s", "Zoom · <b>top</b>", "Erase · not run", "Thought for 0.1 s"]
    results = {part.id: part.text for part in place.turn.reply.parts if part.kind == "result"}
    calls = [part for part in place.turn.reply.parts if part.kind == "call"]
    assert all(results[call.id] in html.unescape(row["content"]) for call, row in zip(calls, rows[1:3], strict=True))
    assert "top" in rows[1]["content"] and "<b>" not in rows[1]["content"]


def test_an_export_has_what_is_not_saved_yet(loaded, tmp_path, monkeypatch):
    monkeypatch.setattr("core.conversation.service.SAVE_SECONDS", 1000)
    visit = Visit("")
    with closing(manager_of(loaded)) as manager, closing(ChatService(manager, tmp_path, Policy())) as service:
        service.ask(visit, TurnOptions(), "What is 2 + 3?", [])
        service.replies.of(visit.chat).stream.wait()
        assert service.chat(visit).turns[0].reply.answer == ""
        assert as_markdown(service.chat_with_live_reply("", visit.chat)).endswith("It is 5.\n")


@pytest.fixture
def endless(loaded, script, tmp_path):
    """A service whose replies go on until they are stopped, and its manager."""
    script.say(f"a</think>{FOREVER}", pause=0.01)
    with (
        closing(manager_of(replace(loaded, model=script, identity="scripted"))) as manager,
        closing(ChatService(manager, tmp_path, Policy())) as service,
    ):
        yield service, manager


def test_of_two_questions_sent_at_once_one_is_refused(endless):
    service, _ = endless
    visit = Visit("")
    together = threading.Barrier(2)

    def send():
        together.wait()
        service.ask(visit, TurnOptions(), "Hello", [RED])

    with ThreadPoolExecutor() as pool:
        errors = [future.exception() for future in [pool.submit(send), pool.submit(send)]]
    assert [type(error) for error in errors if error] == [RequestError]
    assert len(service.kept.listed("")) == len(service.chat(visit).turns) == 1


def test_continue_keeps_the_chosen_picture_and_a_shutdown_is_called_one(endless):
    service, manager = endless
    visit = Visit("")
    service.ask(visit, TurnOptions(), "Hello", [RED, RED])
    eventually(lambda: service.replies.of(visit.chat).turn.reply.answer)
    turn = service.chat(visit).leaf
    service.draw_on(visit, turn, 1)
    service.continue_reply(visit, TurnOptions(), turn)
    manager.close()
    eventually(lambda: not service.replies.of(visit.chat))
    reply = service.chat(visit).turns[0].reply
    assert (reply.boxes_on, reply.notes) == (1, ("Mull was shut down in mid-reply.",))


def test_closing_the_service_says_that_mull_was_shut_down(loaded, script, tmp_path):
    script.say(f"a</think>{FOREVER}", pause=0.01)
    visit = Visit("")
    with closing(manager_of(replace(loaded, model=script, identity="scripted"))) as manager:
        with closing(ChatService(manager, tmp_path, Policy())) as service:
            service.ask(visit, TurnOptions(), "Hello", [])
            eventually(lambda: "hmm" in service.replies.of(visit.chat).turn.reply.answer)
        with closing(ChatService(manager, tmp_path, Policy())) as service:
            reply = service.chat(visit).turns[0].reply
    assert "hmm" in reply.answer and reply.notes == ("Mull was shut down in mid-reply.",)


def test_a_second_question_follows_the_first_without_a_page(loaded, tmp_path):
    visit = Visit("")
    with closing(manager_of(loaded)) as manager, closing(ChatService(manager, tmp_path, Policy())) as service:
        for question in ("My name is Ada.", "What is my name?"):
            service.ask(visit, TurnOptions(), question, [])
            eventually(lambda: not service.replies.of(visit.chat))
        assert service.chat(visit).branch[-1].reply.answer == "Your name is Ada."


def test_rtp_llms_names_for_speculation_are_taken():
    speed = Speed(force_disable_sp_run=True, sp_advice_prompt="a", sp_edit=True)
    assert speed == Speed(no_speculation=True, draft_text="a", draft_in_order=True)
