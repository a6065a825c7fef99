"""Parts of a message that are more than one picture's or one clip's bytes."""

import base64

import pytest

from core.media.loader import open_media
from core.media.urls import UrlReader
from tests.api.calling import about, answer, encoded, post
from tests.clips import number_of, numbered
from tests.test_pictures import saved
from ui.api.messages import Part

FRAMES = [base64.b64encode(saved(numbered(number), "JPEG")).decode() for number in range(4)]
URLS = [f"data:image/jpeg;base64,{frame}" for frame in FRAMES]
JOINED = "data:video/jpeg;base64," + ",".join(FRAMES)


def read(part):
    return Part.model_validate(part).read(UrlReader(), "part")[0]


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
