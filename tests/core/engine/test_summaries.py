"""Speech that does not fit the context is summed up in stages, and a chat keeps what was chosen of its files."""

import contextlib
import re
from dataclasses import replace

import numpy as np
import pytest

from core import Attachment, Request
from core.chats.archive import read_archive, write_archive
from core.conversation.exchange import TurnOptions
from core.conversation.service import ChatService, Visit
from core.engine.fitting import line_tokens
from core.engine.summary import Summariser, _timed
from core.media.subtitles import write_subtitles
from core.request.speech import Line, Speech
from core.sharing.policy import Policy
from tests.support.calling import answer, as_url
from tests.support.clips import write_sound
from tests.support.offices import attached
from tests.support.servers import eventually, manager_of

LINES = tuple(Line(n / 2, n / 2 + 0.4, f"The tide at berth {n} is high. " * 8) for n in range(400))


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    folder = tmp_path_factory.mktemp("lecture")
    (folder / "talk.srt").write_text(write_subtitles(Speech(LINES), "srt"))
    return write_sound(folder / "talk.wav", np.zeros(201 * 8000), "pcm_s16le", 8000), folder / "talk.srt"


@pytest.fixture
def service(loaded, script, tmp_path):
    manager = manager_of(replace(loaded, model=script, identity="scripted"))
    with contextlib.closing(manager), contextlib.closing(ChatService(manager, tmp_path, Policy())) as service:
        yield service


def answered(service, visit, question, *paths):
    service.ask(visit, TurnOptions(think=False), question, list(map(Attachment.from_path, paths)))
    eventually(lambda: service.chat(visit).branch[-1].reply.state != "writing")
    return service.chat(visit).branch[-1].reply


def test_a_long_recording_is_summed_up_once_with_its_times(service, script, files, tmp_path):
    script.say("Tides.")
    reply = answered(service, visit := Visit(""), "Sum it up.", *files)
    times = re.findall(r"\[(\d:\d\d)\] Tides\.", script.prompt())
    assert len(times) > 5 and times[0] == "0:00" and times[-1] > "2:50" and times == sorted(times)
    assert "sums up a passage" in script.prompt() and "reads its own summary" in reply.notes[0]
    script.say("More.")
    answered(service, visit, "And?")
    assert len(script.states) == 1 and "Tides." in script.prompt()
    assert list(tmp_path.rglob("point-*.txt"))


def test_a_summary_reports_its_progress_goes_on_after_a_stop_and_is_itself_summed_up(scripted_engine, script):
    def stop(progress):
        if progress.fraction:
            raise InterruptedError

    script.say("The tides are high at all of the berths in the harbour. " * 2)
    reports = []
    summariser = Summariser(scripted_engine, Request(owner="stages"), "talk.wav", None, stop)
    with pytest.raises(InterruptedError):
        summariser.summary(LINES, 100)
    points = replace(summariser, report=reports.append).summary(LINES, 100)
    assert reports[0].fraction > 0 and reports[0].stage == "Summarising talk.wav"
    assert reports[-1].stage.startswith("Shortening") and points[-1].end == LINES[-1].end
    assert sum(line_tokens(scripted_engine, points)) <= 100


def test_the_api_sums_up_as_the_page_does(scripted_server, script, files):
    script.say("Tides.")
    parts = [{"type": "file", "file": {"filename": path.name, "file_data": as_url(path)}} for path in files]
    reply = answer(scripted_server, "/v1/chat/completions", messages=[{"role": "user", "content": parts}])
    assert "[0:00] Tides." in script.prompt() and "reads its own summary" in reply["notes"][0]


def test_a_point_has_the_time_of_the_line_that_it_is_about():
    passage = [Line(n, n + 1, text) for n, text in enumerate(["Well, hello.", "So the ferry is late.", "The end."])]
    assert _timed("The ferry runs late.", passage) == Line(1, 3, "The ferry runs late.")


def test_corrections_reach_the_model_and_travel_with_an_export(service, script, files, tmp_path):
    (short := tmp_path / "talk.srt").write_text(write_subtitles(Speech(LINES[:2]), "srt"))
    script.say("Yes.")
    answered(service, visit := Visit(""), "Well?", files[0], short)
    for line, text in zip(LINES, ["Low tide.", ""], strict=False):
        service.kept.correct_speech(
            visit.chat, service.chat(visit).turns[0].files[0].digest, [replace(line, text=text)]
        )
    write_archive(service.kept, service.chat(visit), tmp_path / "chat.zip")
    service.open(visit, read_archive(service.kept, "", tmp_path / "chat.zip"))
    answered(service, visit, "And?")
    assert "[0:00] Low tide." in script.prompt() and "berth" not in script.prompt()


def test_a_chat_goes_on_if_a_stored_choice_names_a_part_that_its_file_no_longer_has(service, script):
    script.say("Yes.")
    turn = service.kept.add("", chat := "a" * 32, None, "Well?", [attached("fees.xlsx", pages=(1, 3))])
    service.open(visit := Visit(""), chat)
    assert answered(service, visit, "And?").answer == "Yes." and "Gull" in script.prompt()
    assert service.attachments(visit, turn)[0].pages == (1, 2)
