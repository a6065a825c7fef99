"""What the model is given of a question and its files, and what the user is told when that fails."""

import re
from contextlib import closing
from dataclasses import replace

import pytest

import mull as library
from core.chats.archive import as_markdown
from core.chats.records import SavedReply, Text
from core.chats.store import ChatStore
from core.conversation.exchange import TurnOptions
from core.conversation.service import ChatService, Visit
from core.request.errors import ContextError
from core.request.events import PromptProgress
from core.request.request import Attachment
from core.sharing.policy import Policy
from tests.support.commands import mull
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of
from tests.support.toy import DOCUMENTS, MEDIA, MEETING
from ui.chat.transcript import placed, reply_rows

RED, BLACK = (Attachment.from_path(MEDIA / name) for name in ("red-top.png", "black-bottom.webp"))


@pytest.fixture
def service(loaded, script, tmp_path):
    manager = manager_of(replace(loaded, model=script, identity="scripted", context=900))
    with closing(manager), closing(ChatService(manager, tmp_path, Policy())) as service:
        yield service


def test_what_is_piped_in_is_attached_whatever_its_kind():
    piped = mull("ask", "Describe the picture.", "--model", "demo", input=RED.source.read_bytes())
    assert piped.stdout == "A red shape at the top.\n"
    too_long = mull("ask", "Summarise this", "--model", "demo", "--context", 99, input="A report. " * 99)
    assert too_long.exit_code == 1 and "standard input" in " ".join(too_long.stderr.split())
    assert mull("ask", "Hello", "--model", "demo", input="\n").stdout == "Hello! How can I help?\n"


def test_a_program_can_name_pages_as_the_command_does():
    def tokens(choice):
        file = f"{DOCUMENTS / 'regatta.pptx'}{choice}"
        return library.ask("Hello", file, model="demo", max_tokens=1).usage.prompt_tokens

    try:
        assert tokens("#pages=1&as=text") < tokens("#pages=1-2&as=text")
    finally:
        library.unload()


def test_the_model_is_told_the_names_of_pictures(service, script):
    def prompt_of(visit, question, *files):
        script.say("a</think>b")
        service.ask(visit, TurnOptions(), question, files)
        eventually(lambda: not service.replies.of(visit.chat))
        return script.prompt()

    both = prompt_of(Visit(""), "Which is larger?", RED, BLACK)
    assert all(f"File: {file.name}\n<|vision_start|>" in both for file in (RED, BLACK))
    assert "File:" not in prompt_of(visit := Visit(""), "What is this?", RED)
    assert f"File: {RED.name}\n<|vision_start|>" in prompt_of(visit, f"And in {RED.name}?")


def test_a_file_that_is_too_long_is_told_of_in_tokens_with_a_cure(service):
    with pytest.raises(ContextError) as raised:
        service.ask(Visit(""), TurnOptions(), "Well?", [Attachment(b"A long report.\n" * 9000, "report.txt")])
    message = str(raised.value)
    assert "fewer parts of report.txt" in message and "characters" not in message and "new chat" not in message
    assert 50_000 < raised.value.tokens < 135_000


def test_an_edit_that_is_refused_leaves_the_reply_running(service, script):
    script.say(FOREVER, pause=0.01)
    service.ask(visit := Visit(""), TurnOptions(), "Well?", [])
    live = service.replies.of(visit.chat)
    with pytest.raises(ContextError):
        service.ask_again(visit, TurnOptions(), visit.last, "7" * 2000)
    assert live.busy and not live.stopped
    service.ask_again(visit, TurnOptions(), visit.last)
    assert service.chat(visit).turns[0].reply.state == "cancelled" and service.replies.of(visit.chat).busy


@pytest.mark.parametrize(
    ("question", "answer", "played"),
    [
        ("And in the first recording?", "At 0:02.", [0]),
        ("What is in meeting.ogg?", "At 0:02.", [0]),
        ("Well?", "At 0:01.", [1]),
        ("Well?", "At 0:30.", [0]),  # the second is shorter
        ("Compare them", "In `meeting.ogg` at 0:01. At 0:01 in blue-up.mp4.\n\n# meeting.ogg\n- 0:01", [0, 1, 0]),
    ],
)
def test_a_time_plays_the_recording_that_was_meant(tmp_path, question, answer, played):
    files = [Attachment.from_path(path) for path in (MEETING, MEDIA / "blue-up.mp4")]
    with closing(ChatStore(tmp_path)) as store:
        turn = store.add("", "a", None, question, files)
        store.save(turn.model_copy(update={"reply": SavedReply(state="stop", parts=(Text(text=answer),))}))
        kept = [file.but(source=store.files.path(file.digest)) for file in files]
        (place,) = placed(store.chat("", "a"), lambda _: kept, 0)
    digests = [file.digest for file in files]
    assert [digests.index(found) for found in re.findall("[0-9a-f]{64}", reply_rows(place)[0]["content"])] == played


def test_the_time_left_to_read_a_prompt_goes_by_the_speed_so_far():
    def left(processed, seconds):
        return PromptProgress("Reading", total=28_000, cached=8000, processed=processed, seconds=seconds).time_left

    assert [left(8000, 0), left(9000, 10), left(24_000, 160), left(27_900, 199)] == [
        "",
        "about 3 min left",
        "about 40 s left",
        "",
    ]


def test_a_search_for_a_language_finds_its_signs_and_an_export_has_the_system_prompt(tmp_path):
    with closing(ChatStore(tmp_path)) as store:
        for chat in ("Is C++ fast?", "Is C fast?", "Is c# fast?"):
            store.add("", chat, None, chat, [])
        assert [[found.id for found in store.listed("", word)] for word in ("c++", "C#")] == [
            ["Is C++ fast?"],
            ["Is c# fast?"],
        ]
        chat = store.chat("", "Is C fast?").model_copy(update={"settings": {"system": "Be brief."}})
    assert "## System prompt\n\nBe brief.\n\n## You" in as_markdown(chat)
