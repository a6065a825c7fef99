"""A picture reaches the model, and the page, in the colours that a viewer shows. Pillow's LittleCMS is the measure."""

import base64
import contextlib
import io
import struct

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, PngImagePlugin

from core import Attachment
from core.media.loader import open_media
from core.media.pixels import Size
from core.media.thumbnails import thumbnail
from core.request.errors import MediaError
from tests.support.pictures import managed, saved, seen
from tests.support.profiles import GREY, P3, PRESS
from tests.support.toy import MEDIA
from ui.chat.previews import preview

pytestmark = pytest.mark.unit

GREEN, GREEN_IN_P3 = (20, 200, 60), (93, 197, 81)
PATCHES = Image.fromarray(np.random.default_rng(0).integers(0, 256, (4, 4, 3), np.uint8)).resize((64, 64), 0)


def png(image, **chunks):
    info = PngImagePlugin.PngInfo()
    for name, data in chunks.items():
        info.add(name.encode(), data)
    return saved(image, "PNG", pnginfo=info)


def is_green(pixels, within=3):
    return np.abs(np.array(pixels, int) - GREEN).max() <= within


@pytest.mark.parametrize(
    ("kind", "mode", "profile", "space"),
    [(kind, "RGB", P3, "RGB") for kind in ("JPEG", "PNG", "WEBP", "TIFF", "AVIF")]
    + [(kind, "RGBA", P3, "RGB") for kind in ("PNG", "WEBP", "TIFF", "AVIF")]
    + [(kind, "P", P3, "RGB") for kind in ("PNG", "TIFF")]
    + [(kind, "L", GREY, "L") for kind in ("JPEG", "PNG", "TIFF", "AVIF")]
    + [(kind, "LA", GREY, "L") for kind in ("PNG", "TIFF")]
    + [(kind, "CMYK", PRESS, "CMYK") for kind in ("JPEG", "TIFF")],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_profile_is_applied(kind, mode, profile, space):
    data = saved(PATCHES.convert(mode, dither=Image.Dither.NONE), kind, icc_profile=profile)
    stored = Image.open(io.BytesIO(data))
    expected = managed(stored, profile, space)
    assert np.abs(expected - np.array(stored.convert("RGB"), int)).max() > 20
    assert np.array_equal(seen(data), expected)
    halved = open_media(Attachment(data, "a")).pixels(Size(32, 32))
    assert np.abs(halved[4::8, 4::8].astype(int) - expected[8::16, 8::16]).mean() < 2


def test_a_deep_grey_has_its_profile_too():
    grey = PATCHES.convert("L")
    assert np.array_equal(
        seen(saved(np.array(grey, np.uint16) * 257, "PNG", icc_profile=GREY)), managed(grey, GREY, "L")
    )


@pytest.mark.parametrize("kind", ["PNG", "WEBP"])  # Pillow crashes as it writes such an AVIF
def test_an_animation_has_its_profile_and_its_orientation(kind):
    exif = Image.Exif()
    exif[0x0112] = 6
    frames = [PATCHES.crop((0, top, 64, top + 32)) for top in (0, 32)]
    options = {"icc_profile": P3, "exif": exif, "lossless": True}
    data = saved(frames[0], kind, save_all=True, append_images=frames[1:], duration=100, **options)
    clip = open_media(Attachment(data, "a"))
    for frame, (_, pixels) in zip(frames, clip.frames([0, 1], clip.size), strict=True):
        assert np.abs(pixels.astype(int) - np.rot90(managed(frame, P3), -1)).mean() < 1.5


@pytest.mark.parametrize("name", ["green-p3-profile.heic", "green-p3-tags.heic"])
def test_a_heic_in_display_p3(name):
    assert is_green(seen((MEDIA / name).read_bytes()), within=8)


def test_tags_give_what_the_same_profile_gives():
    chromaticities = struct.pack(">8I", 31270, 32900, 68000, 32000, 26500, 69000, 15000, 6000)
    for data in (png(PATCHES, cICP=bytes([12, 13, 0, 1])), png(PATCHES, gAMA=(45455).to_bytes(4), cHRM=chromaticities)):
        assert np.abs(seen(data) - managed(PATCHES, P3)).max() <= 2
    avif = saved(PATCHES, "AVIF")
    tagged = avif.replace(b"nclx\0\1", b"nclx\0\x0c")
    assert np.abs(seen(tagged) - managed(Image.open(io.BytesIO(avif)), P3)).max() <= 2


def test_a_pngs_gamma_counts_unless_it_means_srgb():
    grey, linear = Image.new("L", (8, 8), 55), (100_000).to_bytes(4)
    assert (seen(png(grey, gAMA=linear)) == 128).all()
    assert (seen(png(grey, gAMA=linear, sRGB=b"\0")) == 55).all()
    assert (seen(png(grey, gAMA=(45455).to_bytes(4))) == 55).all()


@pytest.mark.parametrize("profile", [b"junk", P3[:200], PRESS, GREY], ids=["junk", "cut", "cmyk", "grey"])
def test_a_profile_that_does_not_fit_is_ignored(profile):
    assert np.array_equal(seen(saved(PATCHES, "PNG", icc_profile=profile)), PATCHES)


@pytest.mark.filterwarnings("error")
@given(
    st.fixed_dictionaries(
        {"gAMA": st.binary(min_size=4, max_size=4)},
        optional={
            "cICP": st.binary(min_size=4, max_size=4),
            "cHRM": st.lists(st.integers(0, 100_000).map(lambda number: number.to_bytes(4)), max_size=9).map(b"".join),
        },
    )
)
def test_any_tags_leave_white_white(chunks):
    with contextlib.suppress(MediaError):
        assert seen(png(Image.new("RGBA", (4, 4)), **chunks)).min() > 245


def test_the_page_shows_the_same_colours_and_no_preview_of_an_older_release(tmp_path):
    (tmp_path / "original").write_bytes(saved(Image.new("RGB", (32, 32), GREEN_IN_P3), "PNG", icc_profile=P3))
    Image.new("RGB", (32, 32), GREEN_IN_P3).save(tmp_path / "preview.jpg")
    attachment = Attachment(tmp_path / "original", "a.png")
    assert is_green(Image.open(preview(attachment)), within=5)
    assert is_green(Image.open(io.BytesIO(base64.b64decode(thumbnail(attachment).partition(",")[2]))), within=5)
