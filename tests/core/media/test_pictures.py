import contextlib
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from core import Attachment
from core.media.limits import PixelBudget
from core.media.loader import open_media
from core.media.picture import Picture
from core.media.pixels import Size
from core.media.sizing import Sizing
from core.request.errors import MediaError
from tests.support.pictures import saved, seen
from tests.support.toy import MEDIA

pytestmark = pytest.mark.unit

UPRIGHT = np.zeros((96, 64, 3), np.uint8)
UPRIGHT[:48, :32], UPRIGHT[48:] = (220, 30, 30), (30, 60, 220)


@pytest.mark.parametrize(
    ("kind", "options"), [("PNG", {}), ("WEBP", {"lossless": True}), ("GIF", {}), ("BMP", {}), ("TIFF", {})]
)
def test_lossless_formats_give_the_same_pixels(kind, options):
    assert np.array_equal(seen(saved(UPRIGHT, kind, **options)), UPRIGHT)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF", "AVIF"])
@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, 1), (8, 3)])
def test_exif_rotation(kind, orientation, turns):
    exif = Image.Exif()
    exif[0x0112] = orientation
    assert np.abs(seen(saved(np.rot90(UPRIGHT, turns), kind, exif=exif)) - UPRIGHT).mean() < 4


def test_a_phones_heic_is_turned_once():
    assert np.abs(seen((MEDIA / "sideways.heic").read_bytes()) - UPRIGHT).mean() < 4


def test_what_is_transparent_becomes_white():
    pixels = np.random.default_rng(0).integers(0, 256, (32, 32, 4), np.uint8)
    pixels[..., 3] = 0
    pixels[10:20], pixels[25] = (0, 0, 0, 255), (0, 0, 0, 128)
    expected = np.full((32, 32, 3), 255)
    expected[10:20], expected[25] = 0, 127
    assert np.array_equal(seen(saved(pixels, "PNG")), expected)
    assert np.array_equal(seen(saved(Image.fromarray(pixels).convert("LA"), "PNG")), expected)
    assert (seen(saved(Image.new("P", (8, 8)), "GIF", transparency=0)) == 255).all()


@pytest.mark.parametrize("kind", ["JPEG", "TIFF"])
def test_cmyk(kind):
    assert np.abs(seen(saved(Image.fromarray(UPRIGHT).convert("CMYK"), kind)) - UPRIGHT).mean() < 4


@pytest.mark.parametrize(
    ("kind", "number_type", "white"),
    [("PNG", np.uint16, 65535), ("TIFF", ">u2", 65535), ("TIFF", np.int32, 65535), ("TIFF", np.float32, 1)],
)
def test_deep_greys_are_scaled_not_clipped(kind, number_type, white):
    ramp = np.tile(np.arange(256), (8, 1))
    assert np.array_equal(seen(saved((ramp / 255 * white).round(4).astype(number_type), kind))[..., 0], ramp)


def test_further_pages_are_mentioned_and_a_phones_second_view_is_no_video():
    more = {"save_all": True, "append_images": [Image.new("RGB", (64, 96))]}
    assert "first page" in open_media(Attachment(saved(UPRIGHT, "TIFF", **more), "scan")).notes[0]
    assert np.abs(seen(saved(UPRIGHT, "MPO", **more)) - UPRIGHT).mean() < 4


def test_a_huge_photograph_fits_the_budget(loaded):
    view = loaded.prompts.processor.view(
        Attachment(saved(Image.new("L", (12000, 9000), 90), "JPEG"), "huge"), loaded.detail
    )
    assert view.tokens == 88
    assert (view.pieces[0].inputs == 90).all()


def claiming(width, height):
    png, header = saved(UPRIGHT, "PNG"), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return png[:12] + header + struct.pack(">I", zlib.crc32(header)) + png[33:]


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "is empty"),
        (b"Dear diary, " * 500, "not a picture or a video"),
        (saved(UPRIGHT, "JPEG")[:-200], "cut off or damaged"),
        (saved(UPRIGHT, "PNG")[:100], "cut off or damaged"),
        (saved(Image.new("L", (402, 2)), "PNG"), "crop it"),
        (claiming(17000, 17000), "megapixels"),
        (claiming(90000, 90000), "megapixels"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_files_are_named_with_the_cure(data, message):
    with pytest.raises(MediaError, match=f"picture.txt.*{message}"):
        seen(data)


@pytest.mark.filterwarnings("ignore")
@given(
    st.sampled_from(["JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF", "AVIF"]),
    st.lists(st.tuples(st.integers(0, 300), st.integers(0, 255))),
)
def test_damage_gives_pixels_or_a_message(kind, changes):
    data = bytearray(saved(UPRIGHT, kind))
    for place, byte in changes:
        data[place % len(data)] = byte
    with contextlib.suppress(MediaError):
        media, size = open_media(Attachment(bytes(data), "damaged")), Size(32, 32)
        pixels = media.pixels(size) if isinstance(media, Picture) else next(iter(media.frames([0], size)))[1]
        assert pixels.shape == (32, 32, 3)


@pytest.mark.parametrize(
    ("size", "fitted"),
    [((640, 480), (640, 480)), ((1920, 1080), (1920, 1088)), ((100, 100), (256, 256)), ((1, 1), (256, 256))],
)
def test_the_published_sizes(size, fitted):
    assert Sizing().picture(Size(*size), 16384) == fitted


@given(st.integers(1, 20000), st.integers(1, 20000), st.integers(4, 20000))
def test_any_size_fits_any_budget(width, height, budget):
    size = Sizing().picture(Size(width, height), budget)
    assert size.width % 32 == size.height % 32 == 0
    assert 1 <= Sizing().tokens(size) <= budget


def test_large_pictures_are_decoded_in_turn_and_small_ones_pass_them(monkeypatch):
    monkeypatch.setattr("core.media.picture.DECODING", budget := PixelBudget(8000))
    large, small = saved(UPRIGHT, "PNG"), saved(UPRIGHT[:16], "PNG")
    with ThreadPoolExecutor(2) as threads:
        with budget.holding(10**9):
            waiting = threads.submit(seen, large)
            assert np.array_equal(threads.submit(seen, small).result(30), UPRIGHT[:16])
            assert not waiting.done()
        assert np.array_equal(waiting.result(30), UPRIGHT)
        with pytest.raises(MediaError):
            seen(large[:100])
        assert np.array_equal(threads.submit(seen, large).result(30), UPRIGHT)
