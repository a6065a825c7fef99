"""Long videos, very tall pictures, and regions."""

import contextlib
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from core import Attachment, Detail
from core.engine.fitting import cost_of, offer_for
from core.engine.local import LocalEngine
from core.media.documents import OVERLAP, contents_of, parts_of, tiles_of
from core.media.loader import open_media
from core.media.notation import clock_time, read_pages, read_time, split_choices, written_choices
from core.media.pixels import Size
from core.request.errors import ContextError, MediaError
from core.request.speech import Line, Speech
from core.system.settings import ModelSettings
from tests.support.clips import SLIDE, lecture, write_show
from tests.support.toy import MEDIA

DETAIL = Detail(picture_tokens=384, video_tokens=1024)


def times_seen(engine, attachment, detail=DETAIL):
    return [shot.times for shot in engine.sight(attachment, detail).shots]


@pytest.mark.parametrize(
    "keys",
    [{"key_every": 10}, {"key_every": 3000}, {"key_every": 10, "more_keys": (SLIDE[0] - 1, SLIDE[0])}],
    ids=["by key frames", "between them", "just after another key frame"],
)
def test_ten_seconds_in_an_hour_reach_the_model(engine, tmp_path, keys):
    clip = Attachment.from_path(write_show(tmp_path / "a.mp4", lecture, 3600, rate=1, **keys))
    view = engine.sight(clip, DETAIL.model_copy(update={"video_tokens": 200}))
    (shot,) = [shot for shot in view.shots if SLIDE[0] <= shot.times[0] < SLIDE[1]]
    assert shot.times[0] == shot.times[1] and shot.frames[0][15:25, 20:60].min() < 120
    assert all(start >= 2000 for start, _ in times_seen(engine, clip.but(span=(2000, 2500))))
    assert any(SLIDE[0] <= start < SLIDE[1] for start, _ in times_seen(engine, clip.but(span=(2000, 2500))))


def test_a_still_video_is_one_frame_unless_frames_are_asked_for(engine, tmp_path):
    clip = Attachment.from_path(write_show(tmp_path / "a.mp4", lambda _: lecture(0), 600, rate=1))
    assert times_seen(engine, clip) == [(0, 0)]
    assert times_seen(engine, clip, DETAIL.model_copy(update={"video_frames": 4})) == [(0, 200), (399, 599)]


def test_scenes_that_do_not_fit_are_counted_in_a_note(engine, tmp_path):
    def flicker(time):
        return np.full((72, 128, 3), int(time) // 10 * 40 % 256, np.uint8)

    clip = Attachment.from_path(write_show(tmp_path / "a.mp4", flicker, 300, rate=1))
    view = engine.sight(clip, Detail(video_tokens=200))
    assert list(view.notes) == [
        f"The model sees the {len(view.shots)} most distinct of 30 scenes in a.mp4. "
        "For more, raise Detail or choose a stretch."
    ]


@pytest.fixture
def screenshot(tmp_path):
    Image.new("RGB", (1280, 12000), "white").save(tmp_path / "long.png")
    return Attachment.from_path(tmp_path / "long.png")


def test_a_tall_screenshot_is_cut_into_tiles_that_can_be_read(engine, screenshot):
    tiles = [part for part in parts_of(screenshot) if isinstance(part, Attachment)]
    assert (len(tiles), tiles[0].region[:2], tiles[-1].region[2:]) == (10, (0, 0), (1280, 12000))
    view = engine.sight(tiles[3], DETAIL)
    assert view.shots[0].frames[0].shape[1] >= 0.65 * 1280 and not view.notes
    assert "too far for small text" in engine.sight(tiles[3], DETAIL.scaled(0.25)).notes[0]
    assert "too far for small text" in engine.sight(screenshot, DETAIL).notes[0]


@given(st.integers(20, 3000), st.integers(2000, 60000))
def test_tiles_cover_a_picture_and_overlap(width, height):
    tiles = tiles_of(Size(width, height))
    assert bool(tiles) == (max(width, height) >= 3 * min(width, height))
    assert [(top, left, bottom, right) for left, top, right, bottom in tiles] == tiles_of(Size(height, width))
    assert all(tiles[n][3] - tiles[n + 1][1] == OVERLAP for n in range(len(tiles) - 1))
    assert not tiles or tiles[-1][2:] == (width, height)


def test_a_region_has_the_upright_originals_own_pixels():
    photo = Attachment.from_path(MEDIA / "green-top-exif.jpg")
    whole = open_media(photo)
    region = open_media(photo.but(region=(10, 20, 110, 70)))
    assert (region.pixels(region.size) == whole.pixels(whole.size)[20:70, 10:110]).all()
    with pytest.raises(MediaError, match="has no region from"):
        contents_of(photo.but(region=(0, 0, 9000, 10)))


@pytest.fixture
def small(loaded):
    with contextlib.closing(LocalEngine(replace(loaded, context=6000), ModelSettings())) as engine:
        yield engine


def test_of_what_does_not_fit_a_beginning_is_offered_that_does(small):
    talk = Speech(tuple(Line(5 * n, 5 * n + 4, "Hello there. " * 99) for n in range(16)))
    recording = Attachment.from_path(MEDIA / "meeting.ogg").but(speech=talk)
    for file, words in ((Attachment(b"Hello there.\n" * 9000, "a.log"), "part"), (recording, "0:00–0:")):
        with pytest.raises(ContextError):
            cost_of(small, file, DETAIL)
        offer = offer_for(small, file, DETAIL)
        choice = {name: tuple(value) for name, value in offer.choice.items()}
        assert offer.words.startswith(words) and 2000 < cost_of(small, file.but(**choice), DETAIL).tokens <= 4500


@given(st.integers(0, 400_000))
def test_a_time_is_read_as_it_is_written(seconds):
    assert read_time(clock_time(seconds)) == read_time(f" {seconds},0") == seconds


@pytest.mark.parametrize("typed", ["1-3, 7", "7;1 – 3", " 1 2 3 7,", "1-2,2-3,7"])
def test_pages_as_people_type_them(typed):
    assert read_pages(typed) == (1, 2, 3, 7)


@given(st.text("0123456789-,:. t=pagesxywh&#٣", max_size=16))
def test_any_choices_are_read_or_refused(typed):
    with contextlib.suppress(MediaError):
        name, choices = split_choices(f"a.pdf#{typed}")
        assert split_choices(name + written_choices(Attachment(b"", name, **choices))) == (name, choices)


def test_choices_are_read_as_they_are_written():
    choices = {"span": (3750, 3800.5), "pages": (1, 2, 9), "region": (1, 2, 4, 6), "form": "text"}
    assert split_choices("a#1.mp4#t=1:02:30,1:03:20.5&pages=1-2,9&xywh=1,2,3,4&as=text") == ("a#1.mp4", choices)
    assert split_choices("a" + written_choices(Attachment(b"", "a", **choices))) == ("a", choices)
