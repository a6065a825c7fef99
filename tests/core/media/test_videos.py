import contextlib
import re
import struct
from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from core import Attachment, Detail, RequestError
from core.media import video
from core.media.loader import open_media
from core.media.pixels import Size
from core.media.sizing import Sizing
from core.media.timeline import Timeline
from core.request.errors import MediaError
from tests.support.clips import number_of, numbered, write_clip
from tests.support.hub import Handler, http_server
from tests.support.toy import MEDIA


@pytest.fixture(scope="module")
def look(loaded):
    def look(source, **detail):
        """The numbers of the frames that the model gets, the times that it is told, and the view."""
        attachment = Attachment(source, "clip")
        view = loaded.prompts.processor.view(
            attachment, Detail(**detail).over(Detail(video_tokens=20000, picture_tokens=99))
        )
        numbers = [number_of(frame) for piece in view.pieces for frame in piece.inputs]
        return numbers, [float(time) for time in re.findall(r"<([\d.]+) seconds>", view.text)], view

    return look


def test_ten_seconds_give_ten_pairs(look, tmp_path):
    numbers, times, view = look(write_clip(tmp_path / "a.mp4", 300))
    assert numbers == np.linspace(0, 299, 20).round().tolist()
    assert (len(times), times[0], times[-1], view.notes) == (10, 0.3, 9.7, ())


@pytest.mark.parametrize(
    ("name", "codec"),
    [("a.mp4", "libx264"), ("a.mov", "libx265"), ("a.mkv", "libx264"), ("a.webm", "libvpx-vp9"), ("a.avi", "mpeg4"),
     ("a.avi", "libx264"), ("a.ts", "libx264"), ("a.flv", "libx264"), ("a.mpg", "mpeg2video"), ("a.wmv", "wmv2")],
)  # fmt: skip
def test_times_come_from_the_source_in_any_container(look, tmp_path, name, codec):
    numbers, times, _ = look(write_clip(tmp_path / name, 181, codec=codec), video_frames=4)
    guessed = name.endswith((".avi", ".mpg"))  # these do not store every frame's time
    assert numbers == pytest.approx([0, 60, 120, 180], abs=2 * guessed)
    assert times == [1.0, 5.0]


def test_a_bare_stream_has_frames_too(look, tmp_path):
    assert look(write_clip(tmp_path / "a.h264", 181), video_frames=4)[0] == [0, 60, 120, 180]


def test_a_cap_spreads_frames_over_the_whole_clip(look, tmp_path):
    numbers, times, _ = look(write_clip(tmp_path / "a.mp4", 400, rate=10), video_fps=1, video_max_frames=8)
    assert (numbers, len(times)) == (list(range(0, 400, 57)), 4)
    with pytest.raises(RequestError, match="only one"):
        look(tmp_path / "a.mp4", video_fps=1, video_frames=8)


@pytest.mark.parametrize(("count", "expected"), [(1, [0, 0]), (3, [0, 1, 2, 2]), (5, [0, 1, 2, 3, 4, 4])])
def test_an_odd_count_repeats_the_last_frame(look, tmp_path, count, expected):
    assert look(write_clip(tmp_path / "a.mp4", count, rate=1))[0] == expected


def test_the_index_may_stand_at_either_end(look, tmp_path):
    first, last = write_clip(tmp_path / "a.mp4", 150, movflags="faststart"), write_clip(tmp_path / "b.mp4", 150)
    assert look(first.read_bytes())[:2] == look(last.read_bytes())[:2]


def test_uneven_frames_are_chosen_and_labelled_by_time(look, tmp_path):
    times = [*np.arange(100) / 100, 3, 5.5, 9]
    assert look(write_clip(tmp_path / "a.mkv", times=times), video_frames=4)[:2] == ([0, 100, 101, 102], [1.5, 7.2])


CONTAINERS = [("a.mp4", "libx264"), ("a.mkv", "libx264"), ("a.webm", "libvpx-vp9")]


def shown(clip, indices):
    return [(round(time, 1), number_of(pixels)) for time, pixels in clip.frames(indices, clip.size)]


@pytest.mark.parametrize(("name", "codec"), CONTAINERS)
def test_a_screen_recording_has_its_true_length_and_times(tmp_path, name, codec):
    clip = open_media(Attachment.from_path(write_clip(tmp_path / name, times=[0, 30, 31, 60], codec=codec)))
    assert (round(clip.timeline.duration, 1), clip.notes) == (60, ())
    assert shown(clip, clip.timeline.paired(28, 28)) == [(0, 0), (0, 0), (30, 1), (31, 2), (60, 3), (60, 3)]


@pytest.mark.parametrize(("name", "codec"), CONTAINERS)
def test_a_last_frame_that_is_held_is_seen_to_the_end(tmp_path, name, codec):
    path = write_clip(tmp_path / name, times=[*np.arange(60) / 30], end=22, codec=codec)
    clip = open_media(Attachment.from_path(path))
    assert (round(clip.timeline.duration, 1), clip.notes) == (22, ())
    assert shown(clip, clip.timeline.spread(4)) == [(0, 0), (2, 59), (21.9, 59)]
    trimmed = open_media(Attachment(path, name, span=(10, 15)))
    assert shown(trimmed, trimmed.timeline.spread(4)) == [(10, 59)]


def test_a_whole_matroska_file_lasts_as_long_as_its_header_says(tmp_path):
    three_seconds, a_minute = (b"\x44\x89\x88" + struct.pack(">d", length) for length in (3000, 60_000))
    data = write_clip(tmp_path / "a.mkv", 30, rate=10).read_bytes().replace(three_seconds, a_minute)
    clip = open_media(Attachment(data, "a.mkv"))
    assert (clip.timeline.duration, clip.notes) == (60, ())


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.flv", "a.ts"])
def test_the_clock_is_a_players_when_sound_begins_earlier_and_ends_later(tmp_path, name):
    clip = open_media(Attachment.from_path(write_clip(tmp_path / name, times=[*2 + np.arange(90) / 30], sound=9)))
    assert (clip.timeline.times[0], clip.timeline.duration) == pytest.approx((2, 9), abs=0.25)
    assert not any("ends early" in note for note in clip.notes)


@given(st.lists(st.floats(0.01, 40), max_size=30), st.integers(1, 80))
def test_frames_far_apart_share_a_time_only_for_want_of_room(gaps, count):
    times = [0, *np.cumsum(gaps)]
    timeline = Timeline.of(times, times[-1] + 0.1, 30)
    indices, taken = timeline.paired(count, count), timeline.spread(count)
    assert indices == sorted(indices) and set(indices) == set(taken)
    assert len(indices) % 2 == 0 and len(indices) <= count + 1
    if count >= 2 * len(taken):
        assert all(times[late] - times[early] < 1.001 for early, late in zip(indices[::2], indices[1::2], strict=True))


@pytest.mark.parametrize("kind", ["gif", "webp", "png"])
def test_an_animation_is_a_video(look, tmp_path, kind):
    first, *rest = (Image.fromarray(numbered(number)) for number in range(4))
    first.save(tmp_path / f"a.{kind}", save_all=True, append_images=rest, duration=[200, 800, 2000, 100], lossless=True)
    assert look(tmp_path / f"a.{kind}")[:2] == ([0, 1, 2, 2, 3, 3], [0.1, 1.0, 3.0])


@pytest.mark.parametrize(("name", "options"), [("a.mp4", {"movflags": "faststart"}), ("a.mkv", {})])
def test_a_file_that_ends_early_gives_what_it_has_and_says_so(look, tmp_path, name, options):
    whole = write_clip(tmp_path / name, 900, **options).read_bytes()
    numbers, times, view = look(whole[: len(whole) * 3 // 4])
    assert 400 < numbers[-1] < 800
    assert times == pytest.approx([(a + b) / 60 for a, b in zip(numbers[::2], numbers[1::2], strict=True)], abs=0.06)
    assert "ends early" in view.notes[0]


def test_a_lost_index_is_an_error(look, tmp_path):
    with pytest.raises(MediaError, match="cut off"):
        look(write_clip(tmp_path / "a.mp4", 300).read_bytes()[:3000])


def test_sound_is_mentioned(look, tmp_path):
    assert look(write_clip(tmp_path / "a.mp4", 60, sound=True))[2].notes == (
        "The model sees clip but does not hear its sound.",
    )


def test_a_playlist_cannot_open_other_files(look, tmp_path):
    (tmp_path / "list.ffconcat").write_text(f"ffconcat version 1.0\nfile {write_clip(tmp_path / 'a.mp4', 9).name}\n")
    with pytest.raises(MediaError, match="not a picture or a video"):
        look(tmp_path / "list.ffconcat")
    asked = []
    with http_server(type("Web", (Handler,), {"do_GET": lambda own: asked.append(own.respond(404))})) as web:
        (tmp_path / "a.m3u8").write_text(f"#EXTM3U\n#EXT-X-TARGETDURATION:1\n#EXTINF:1,\n{web}/a.ts\n#EXT-X-ENDLIST\n")
        with pytest.raises(MediaError, match="not a picture or a video"):
            look(tmp_path / "a.m3u8")
    assert not asked


def test_an_hour_is_not_decoded_whole(look, tmp_path, monkeypatch):
    path, decoded, original = write_clip(tmp_path / "a.mp4", 18000, rate=5), [], video._decoded
    monkeypatch.setattr(video, "_decoded", lambda *opened: (decoded.append(1) or frame for frame in original(*opened)))
    numbers, times, view = look(path, video_tokens=200, video_fps=2)  # so evenly, and not by scenes
    assert view.tokens <= 200
    assert (numbers[0], numbers[-1]) == (0, 17999)
    assert times == pytest.approx([(a + b) / 10 for a, b in zip(numbers[::2], numbers[1::2], strict=True)], abs=0.06)
    assert len(decoded) <= 49 * len(numbers) < 2000


@given(st.integers(16, 4000), st.integers(16, 4000), st.integers(1, 768), st.integers(32, 20000))
def test_a_budget_drops_frames_before_it_shrinks_them_far(width, height, frames, budget):
    sizing, size = Sizing(), Size(width, height)
    kept, fitted = sizing.clip(size, frames, budget, 9)
    assert -(-kept // 2) * (sizing.tokens(fitted) + 9) <= budget
    if (kept, fitted) != sizing.clip(size, frames, 10**9, 9) and kept > 2:
        assert sizing.tokens(fitted) >= min(64, sizing.tokens(sizing.clip(size, 2, 10**9, 9)[1]))


@settings(max_examples=100)
@given(
    name=st.sampled_from(["red-left.mp4", "green-down.webm"]),
    changes=st.lists(st.tuples(st.integers(0, 5000), st.integers(0, 255))),
)
def test_damage_gives_frames_or_a_message(loaded, name, changes):
    data = bytearray((MEDIA / name).read_bytes())
    for place, byte in changes:
        data[place % len(data)] = byte
    with contextlib.suppress(MediaError):
        assert loaded.prompts.processor.view(Attachment(bytes(data), "damaged"), loaded.detail).pieces


@pytest.mark.parametrize(("matrix", "name"), [("bt2020c", "constant luminance"), ("YCgCo",) * 2, ("ICtCp",) * 2])
def test_colours_that_cannot_be_shown_truly_are_refused_by_name(look, tmp_path, matrix, name):
    with av.open(tmp_path / "a.mp4", "w") as container:
        stream = container.add_stream(
            "libx264", rate=1, width=64, height=32, options={"x264-params": f"colormatrix={matrix}"}
        )
        container.mux([*stream.encode(av.VideoFrame.from_ndarray(numbered(77), format="rgb24")), *stream.encode()])
    with pytest.raises(MediaError, match=f"stores its colours as {name}"):
        look(tmp_path / "a.mp4")


def test_dolby_vision_with_no_ordinary_picture_beneath_is_refused_by_name(look, tmp_path):
    data = write_clip(tmp_path / "a.mp4", 2).read_bytes()
    before, _, after = data.rpartition(b"avc1")
    with pytest.raises(MediaError, match="Dolby Vision profile 5"):
        look(before + b"dvav" + after)


def test_each_screen_of_a_recording_keeps_its_time_while_there_is_room(look, tmp_path):
    path = write_clip(tmp_path / "a.mkv", times=[0, 30, 31, 60])
    assert look(path)[:2] == ([0, 0, 1, 2, 3, 3], [0, 30.5, 60])
    assert look(path, video_frames=4)[0] == [0, 1, 2, 3]


def test_a_stretch_does_not_begin_with_the_frame_before_it(tmp_path):
    file = Attachment.from_path(write_clip(tmp_path / "a.mp4", 100, rate=Fraction(30000, 1001)))
    clip = open_media(file.but(span=(2, 3)))
    assert shown(clip, clip.timeline.spread(2)) == [(2, 60), (3, 89)]
    held = open_media(Attachment.from_path(write_clip(tmp_path / "a.mkv", times=[0, 30, 60])).but(span=(10, 40)))
    assert shown(held, held.timeline.spread(2)) == [(10, 0), (30, 1)]
