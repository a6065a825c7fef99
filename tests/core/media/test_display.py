"""A clip reaches the model as a player shows it. The ffmpeg program's picture is the measure."""

import io
import shutil
import struct
import subprocess

import av
import numpy as np
import pytest
from PIL import Image

from core import Attachment
from core.media.loader import open_media
from tests.support.clips import number_of, write_clip
from tests.support.pictures import managed
from tests.support.profiles import P3
from ui.chat.previews import preview

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program on the PATH")

COLOURS = np.array(
    [
        [(220, 30, 30), (40, 200, 60), (30, 60, 220), (224, 172, 140)],
        [(0, 0, 0), (60, 60, 60), (128, 128, 128), (255, 255, 255)],
    ],
    np.uint8,
)
CHART = COLOURS.repeat(32, 0).repeat(32, 1)
FROM_CHART = "zscale=pin=709:tin=iec61966-2-1:rin=full:npl=203:agamma=0"


def ffmpeg(*arguments, given=None):
    words = [word for part in arguments for word in (part.split() if isinstance(part, str) else [part])]
    return subprocess.run(["ffmpeg", "-v", "error", *words], input=given, stdout=subprocess.PIPE, check=True).stdout


def written(path, options, pixels=CHART):
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    ffmpeg("-f png_pipe -i -", options, path, given=file.getvalue())
    return path


def played(path, filters="null"):
    png = ffmpeg("-i", path, f"-vf {filters} -frames:v 1 -pix_fmt rgb24 -c:v png -f image2pipe -")
    return np.array(Image.open(io.BytesIO(png)), int)


def seen(path):
    clip = open_media(Attachment.from_path(path))
    return next(clip.frames([0], clip.size))[1].astype(int)


def patches(pixels):
    return pixels[16::32, 16::32]


def with_box(path, name, contents):
    """Add a box to the description of an MP4's H.264 track."""
    data, box = bytearray(path.read_bytes()), struct.pack(">I", 8 + len(contents)) + name + contents
    at = data.rindex(b"moov")
    for parent in (b"moov", b"trak", b"mdia", b"minf", b"stbl", b"stsd", b"avc1"):
        at = data.index(parent, at)
        data[at - 4 : at] = (int.from_bytes(data[at - 4 : at]) + len(box)).to_bytes(4)
    at = data.index(b"avcC", at) - 4
    path.write_bytes(data[:at] + box + data[at:])
    return path


def copied(source, target, *, degrees=None, **flips):
    with av.open(source) as old, av.open(target, "w") as new:
        stream = new.add_stream_from_template(old.streams.video[0])
        if degrees is not None:
            stream.set_display_rotation(degrees, **flips)
        for packet in old.demux():
            if packet.size:
                packet.stream = stream
                new.mux(packet)
    return target


def tagged(path, matrix="bt709", levels="tv", primaries="bt709", transfer="iec61966-2-1", layout="yuv420p10le"):
    tags = f"-colorspace {matrix} -color_range {levels} -color_primaries {primaries} -color_trc {transfer}"
    code = 7 if matrix == "smpte240m" else matrix  # older versions of zscale misspell its name
    convert = f"format=gbrp,{FROM_CHART}:m={code}:r={levels}:p={primaries}:t={transfer},format={layout}"
    return written(path, f"-vf {convert} {tags} -crf 1")


@pytest.mark.parametrize("matrix", ["bt709", "smpte170m", "bt2020nc", "smpte240m", "fcc"])
@pytest.mark.parametrize(("levels", "layout"), [("tv", "yuv420p"), ("pc", "yuv420p"), ("pc", "yuv422p10le")])
def test_matrix_and_range(tmp_path, matrix, levels, layout):
    path = tagged(tmp_path / "a.mkv", matrix, levels, layout=layout)
    assert np.abs(patches(seen(path)) - COLOURS).max() <= 4


@pytest.mark.parametrize(
    ("primaries", "transfer"),
    [(name, "iec61966-2-1") for name in ("bt470m", "bt470bg", "smpte170m", "film", "bt2020", "smpte431", "smpte432")]
    + [("bt709", "linear"), ("smpte432", "bt709"), ("bt2020", "bt2020-10")],
)
def test_primaries_and_transfer(tmp_path, primaries, transfer):
    path = tagged(tmp_path / "a.mp4", primaries=primaries, transfer=transfer)
    curve = "bt709" if transfer.startswith("bt") else "iec61966-2-1"
    difference = np.abs(patches(seen(path)) - patches(played(path, f"zscale=p=bt709:t={curve}:agamma=0,format=gbrp")))
    assert difference.mean() < 2.5 and difference.max() <= 12


@pytest.mark.parametrize("transfer", ["arib-std-b67", "smpte2084"])
@pytest.mark.parametrize("name", ["a.mov", "a.webm"])
def test_hdr_is_tone_mapped(tmp_path, name, transfer):
    path = tagged(tmp_path / name, "bt2020nc", primaries="bt2020", transfer=transfer)
    linear = "zscale=t=linear:npl=203:agamma=0,format=gbrpf32le,zscale=p=bt709"
    expected = played(path, f"{linear},tonemap=mobius:param=0.6:desat=0:peak=50,zscale=t=iec61966-2-1,format=gbrp")
    assert np.abs(patches(seen(path)) - patches(expected)).max() <= 8
    assert np.abs(patches(seen(path))[0, 0] - (220, 30, 30)).max() <= 8
    assert np.abs(patches(played(preview(Attachment.from_path(path)))) - patches(seen(path))).max() <= 8


def test_hdrs_highlights_stay_apart(tmp_path):
    greys = np.array([[150, 160, 175, 190]], np.uint8).repeat(32, 0).repeat(32, 1)  # from 220 to 940 nits
    path = written(tmp_path / "a.mp4", "-pix_fmt yuv420p10le -color_primaries bt2020 -color_trc smpte2084", greys)
    assert (np.diff(patches(seen(path))[0, :, 0]) > 1).all()


def test_a_profile_in_the_container(tmp_path):
    path = written(tmp_path / "a.mp4", "-crf 1")
    expected = managed(Image.fromarray(seen(path).astype(np.uint8)), P3)
    assert np.array_equal(seen(with_box(path, b"colr", b"prof" + P3)), expected)


@pytest.mark.parametrize("degrees", [0, 90, 180, 270])
@pytest.mark.parametrize("mirrored", [False, True])
def test_each_orientation(tmp_path, degrees, mirrored):
    path = copied(written(tmp_path / "a.mp4", "-crf 1"), tmp_path / "b.mp4", degrees=degrees, hflip=mirrored)
    assert np.abs(seen(path) - played(path)).mean() < 2


def test_a_slant(tmp_path):
    path = copied(written(tmp_path / "a.mp4", "-crf 1"), tmp_path / "b.mp4", degrees=30)
    assert np.abs(seen(path) - played(path)).mean() < 5


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.ts"])
def test_pixels_that_are_not_square(tmp_path, name):
    path = written(tmp_path / name, "-vf scale=64:64,setsar=2 -c:v libx264 -crf 1")
    assert np.abs(patches(seen(path)) - COLOURS).max() <= 4


def test_the_containers_shape_overrules_the_codecs_and_comes_before_the_turn(tmp_path):
    turned = copied(written(tmp_path / "a.mp4", "-vf scale=64:64,setsar=1 -crf 1"), tmp_path / "b.mp4", degrees=90)
    ffmpeg("-i", turned, "-c copy -aspect 2", path := tmp_path / "c.mp4")
    assert np.abs(patches(seen(path)) - np.rot90(COLOURS)).max() <= 4


def test_a_codecs_crop(tmp_path):
    path = written(tmp_path / "a.mp4", "-crf 1 -bsf:v h264_metadata=crop_right=32:crop_top=32")
    assert np.abs(patches(seen(path)) - COLOURS[1:, :3]).max() <= 4


@pytest.mark.parametrize("name", ["b.mp4", "b.mkv"])
def test_a_containers_crop(tmp_path, name):
    """FFmpeg applies it only from 7.1 on, so the chart itself is the measure."""
    aperture = struct.pack(">8i", 96, 1, 32, 1, 16, 1, -16, 1)  # its size, then its centre's offset, as fractions
    path = copied(with_box(written(tmp_path / "a.mp4", "-crf 1"), b"clap", aperture), tmp_path / name)
    assert seen(path).shape == (32, 96, 3)
    assert np.abs(seen(path) - CHART[:32, 32:]).mean() < 2
    assert played(preview(Attachment.from_path(path))).shape == (32, 96, 3)


@pytest.mark.parametrize(("order", "first"), [("tff", 0), ("bff", 1)])
def test_of_interlaced_fields_the_earlier_is_seen(tmp_path, order, first):
    combed = CHART[:, ::-1].copy()
    combed[first::2] = CHART[first::2]
    path = written(tmp_path / "a.mkv", f"-vf setfield={order} -flags +ildct -x264-params {order}=1 -crf 1", combed)
    assert np.abs(seen(path) - played(path, "yadif")).mean() < 2
    assert np.abs(seen(path) - CHART).mean() < 6


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("a.webm", "-c:v libvpx-vp9 -pix_fmt yuva420p"),
        ("a.webm", "-c:v libvpx -pix_fmt yuva420p -auto-alt-ref 0"),
        ("a.mov", "-c:v prores_ks -pix_fmt yuva444p10le"),
        ("a.mov", "-c:v qtrle"),
        ("a.mkv", "-c:v ffv1"),
    ],
)
def test_what_is_transparent_becomes_white(tmp_path, name, options):
    alpha = np.full((64, 128), 255, np.uint8)
    alpha[:, :32] = 0
    expected = COLOURS.copy()
    expected[:, 0] = 255
    path = written(tmp_path / name, options, np.dstack([CHART, alpha]))
    assert np.abs(patches(seen(path)) - expected).max() <= 8


def test_an_unused_fourth_channel_hides_nothing(tmp_path):
    path = written(tmp_path / "a.avi", "-c:v rawvideo -pix_fmt bgra", np.dstack([CHART, np.zeros((64, 128), np.uint8)]))
    assert np.array_equal(seen(path), CHART)


@pytest.mark.parametrize(
    ("before", "after", "name", "first", "seconds"),
    [("-ss 1", "", "b.mp4", 30, 4), ("", "-output_ts_offset 100", "b.mkv", 0, 5), ("", "", "b.ts", 0, 5)],
)
def test_an_edit_list_and_a_late_start(tmp_path, before, after, name, first, seconds):
    ffmpeg(before, "-i", write_clip(tmp_path / "a.mp4", 150), "-c copy", after, path := tmp_path / name)
    clip = open_media(Attachment.from_path(path))
    frames = [(time, number_of(pixels)) for time, pixels in clip.frames([0, 60], clip.size)]
    assert frames == [(0, first), (2, first + 60)] and number_of(played(path)) == first
    assert (clip.timeline.duration, clip.notes) == (seconds, ())
