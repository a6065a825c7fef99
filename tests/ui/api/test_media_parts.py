"""Parts of a message that are more than one picture's or one clip's bytes."""

import base64

import numpy as np
import openai
import pytest

from core.media.loader import open_media
from core.media.urls import UrlReader
from tests.support.calling import about, answer, as_url, client_of, encoded, post
from tests.support.clips import number_of, numbered
from tests.support.pictures import saved
from tests.support.toy import DOCUMENTS, MEDIA
from ui.api.messages import ContentPart

FRAMES = [base64.b64encode(saved(numbered(number), "JPEG")).decode() for number in range(4)]
URLS = [f"data:image/jpeg;base64,{frame}" for frame in FRAMES]
JOINED = "data:video/jpeg;base64," + ",".join(FRAMES)


def read(part):
    return ContentPart.model_validate(part).read(UrlReader(), "part").attachment


@pytest.mark.parametrize(
    ("part", "times"),
    [
        ({"type": "video", "video": URLS}, [0, 0.5, 1, 1.5]),
        ({"type": "video", "video": URLS, "fps": 0.5}, [0, 2, 4, 6]),
        ({"type": "video_url", "video_url": {"url": JOINED}}, [0, 0.5, 1, 1.5]),
    ],
)
def test_frames_are_a_video(server, part, times):
    clip = open_media(read(part))
    assert [(time, number_of(pixels)) for time, pixels in clip.frames(range(4), clip.size)] == [
        (time, number) for number, time in enumerate(times)
    ]
    assert post(server, messages=about(part), max_tokens=1).status_code == 200


def test_other_frames_are_another_video_to_the_caches():
    parts = [{"video": URLS}, {"video": URLS[::-1]}, {"video": URLS, "fps": 1}]
    assert len({read({"type": "video"} | part).digest for part in parts}) == 3


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        ([], "must list from 1 to 10,000 frames"),
        (JOINED + "," * 10_000, "must list from 1 to 10,000 frames"),
        (JOINED + ",?", "frame 5 of messages.0.content.0 is not valid base64"),
        ([URLS[0], encoded("red-left.mp4")], "frame 2 of messages.0.content.0 is not a still picture"),
        ([JOINED], "frame 1 of messages.0.content.0 is not a still picture"),
    ],
    ids=["none", "many", "base64", "clip", "nested"],
)
def test_a_wrong_frame_is_named(server, frames, message):
    response = post(server, messages=about({"type": "video", "video": frames}))
    assert response.status_code == 400 and message in response.text


@pytest.mark.parametrize(
    "url",
    [
        "data:text/csv;charset=windows-1250;base64," + base64.b64encode("Łódź,5".encode("cp1250")).decode(),
        'data:text/csv;charset="ISO-8859-2",%A3%F3d%BC,5',
        base64.b64encode("Łódź,5".encode()).decode(),
    ],
)
def test_a_file_is_read_in_its_urls_charset(server, url):
    messages = about({"type": "file", "file": {"file_data": url, "filename": "towns.csv"}})
    assert "File: towns.csv\n```\nŁódź,5\n```" in answer(server, "/apply-template", messages=messages)["prompt"]


def sent(address, part, **fields):
    return answer(address, "/v1/chat/completions", messages=about(part), max_tokens=0, **fields)


def test_a_pictures_detail_scales_its_budget_and_a_tall_one_is_cut_into_tiles(server):
    def reply(size, detail):
        url = "data:image/png;base64," + base64.b64encode(saved(np.zeros((*size, 3), np.uint8), "PNG")).decode()
        return sent(server, {"type": "image_url", "image_url": {"url": url, "detail": detail}})

    low, usual, high = (reply((640, 640), detail) for detail in ("low", "auto", "high"))
    tokens = [own["usage"]["prompt_tokens"] - usual["usage"]["prompt_tokens"] for own in (low, high)]
    assert tokens == [25 - 100, 400 - 100] and "notes" not in high
    assert "too far for small text to be read: send it without detail low" in reply((2400, 200), "low")["notes"][0]
    tiled = reply((2400, 200), "auto")
    assert "notes" not in tiled and tiled["usage"]["prompt_tokens"] > 3 * usual["usage"]["prompt_tokens"]


@pytest.mark.parametrize(
    ("name", "words"),
    [("report.docx", "reopens in June"), ("fees.xlsx", "£1,234.50"), ("regatta.pptx", "Notes: Mention the kettle")],
)
def test_an_office_file_is_a_file_part(server, name, words):
    part = {"type": "file", "file": {"filename": name, "file_data": as_url(DOCUMENTS / name)}}
    assert words in answer(server, "/apply-template", messages=about(part))["prompt"]


def test_a_documents_notes_reach_the_reply(server):
    data = base64.b64encode("Où est le café ? À gauche.".encode("cp1252")).decode()
    reply = sent(server, {"type": "file", "file": {"filename": "a.txt", "file_data": data}})
    assert reply["notes"][0].startswith("a.txt was read as")


def test_subtitles_go_with_a_clip_unless_its_sound_is_declined(server):
    cue = base64.b64encode(b"1\n00:00:00,100 --> 00:00:00,900\nUp it goes\n").decode()
    clip = {"type": "video_url", "video_url": {"url": as_url(MEDIA / "blue-up.mp4")}}
    messages = [{"role": "user", "content": [clip, {"type": "file", "file": {"filename": "a.srt", "file_data": cue}}]}]
    assert "File: a.srt" in answer(server, "/apply-template", messages=messages, video_sound=False)["prompt"]
    assert "File: a.srt" not in answer(server, "/apply-template", messages=messages)["prompt"]


def test_what_is_no_sound_is_refused_as_one(server):
    part = {"type": "input_audio", "input_audio": {"data": encoded("red-top.png"), "format": "wav"}}
    assert "is no recording" in post(server, messages=about(part)).json()["error"]["message"]
    with pytest.raises(openai.BadRequestError, match=r"red-top\.png has no sound"):
        client_of(server).audio.transcriptions.create(model="", file=MEDIA / "red-top.png")
