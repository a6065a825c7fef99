"""Colour management: pixels in a file's own colour space become sRGB, which models were trained on.

LittleCMS applies ICC profiles. Colour tags are applied here, because FFmpeg's scaler spends three seconds on a table
before the first pixel, and then either clips HDR's highlights or turns its white grey.
"""

import io
from dataclasses import dataclass
from functools import lru_cache
from typing import Literal

import numpy as np
from PIL import Image, ImageCms

Primaries = tuple[float, ...]
"""The x and y of white, red, green and blue."""
Curve = float | Literal["srgb", "video", "pq", "hlg"]
"""How a signal stands for light. A number is a plain gamma."""

_D65, _ILLUMINANT_C = (0.3127, 0.329), (0.31, 0.316)
_P3 = (0.68, 0.32, 0.265, 0.69, 0.15, 0.06)
BT709: Primaries = (*_D65, 0.64, 0.33, 0.3, 0.6, 0.15, 0.06)
# The keys are the code points of ITU-T H.273, which video, AVIF, HEIC and PNG share.
_PRIMARIES: dict[int, Primaries] = {
    4: (*_ILLUMINANT_C, 0.67, 0.33, 0.21, 0.71, 0.14, 0.08),  # NTSC of 1953
    5: (*_D65, 0.64, 0.33, 0.29, 0.6, 0.15, 0.06),  # PAL
    6: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # NTSC
    7: (*_D65, 0.63, 0.34, 0.31, 0.595, 0.155, 0.07),  # SMPTE 240M
    8: (*_ILLUMINANT_C, 0.681, 0.319, 0.243, 0.692, 0.145, 0.049),  # film
    9: (*_D65, 0.708, 0.292, 0.17, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.314, 0.351, *_P3),  # DCI-P3
    12: (*_D65, *_P3),  # Display P3
    22: (*_D65, 0.63, 0.34, 0.295, 0.605, 0.155, 0.077),  # EBU 3213
}
_CURVES: dict[int, Curve] = {4: 2.2, 5: 2.8, 8: 1.0, 13: "srgb", 16: "pq", 18: "hlg"}
_BRADFORD = np.array([[0.8951, 0.2664, -0.1614], [-0.7502, 1.7135, 0.0367], [0.0389, -0.0685, 1.0296]])
VIDEO_GAMMA = 2.4
WHITE_NITS, HLG_PEAK_NITS = 203, 1000  # by ITU-R BT.2408
KNEE = 0.6  # HDR's light is kept up to this share of white, and all that is brighter is squeezed into the rest


@dataclass(frozen=True)
class Profile:
    """An ICC profile."""

    data: bytes

    def to_srgb(self, image: Image.Image) -> Image.Image:
        """A profile that is damaged, or is for another kind of pixel, is ignored, as viewers ignore it."""
        grey = self.data[16:20] == b"GRAY" and image.mode == "RGB" and _is_grey(image)
        source = image.convert("L") if grey else image
        transform = _transform(self.data, source.mode)
        return transform.apply(source) if transform else image


@dataclass(frozen=True)
class ColourTags:
    """A colour space that is named by its primaries and its transfer curve."""

    primaries: Primaries
    curve: Curve

    @classmethod
    def from_codes(cls, primaries: int, transfer: int) -> "ColourTags":
        """A code that is unspecified or unknown stands for ordinary video."""
        return cls(_PRIMARIES.get(primaries, BT709), _CURVES.get(transfer, "video"))

    @property
    def hdr(self) -> bool:
        return self.curve in ("pq", "hlg")

    def to_srgb(self, image: Image.Image) -> Image.Image:
        """Ordinary video keeps its own curve, since players send that to the screen unchanged."""
        if self.primaries == BT709 and self.curve in ("srgb", "video"):
            return image
        light = _light(np.arange(256) / 255, self.curve).astype(np.float32)[np.asarray(image)]
        if self.curve == "hlg":
            luminance = light @ np.array([[0.2627], [0.678], [0.0593]], np.float32)
            light *= luminance**0.2 * (HLG_PEAK_NITS / WHITE_NITS)
        light = (light @ _to_bt709(self.primaries).T).clip(min=0)
        if self.hdr:
            light = _tone_mapped(light)
        signal = light ** (1 / VIDEO_GAMMA)
        if self.curve != "video":
            signal = np.where(light <= 0.0031308, 12.92 * light, 1.055 * signal - 0.055)
        return Image.fromarray((255 * signal).round().clip(0, 255).astype(np.uint8))


ColourSpace = Profile | ColourTags


def _is_grey(image: Image.Image) -> bool:
    return not np.ptp(np.asarray(image), axis=-1).any()


@lru_cache(4)
def _transform(profile: bytes, mode: str) -> ImageCms.ImageCmsTransform | None:
    try:
        return ImageCms.buildTransform(io.BytesIO(profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None


def _light(signal: np.ndarray, curve: Curve) -> np.ndarray:
    """Linear light, in which white is 1. For HLG it is the scene's light, in which the peak is 1."""
    match curve:
        case "srgb":
            return np.where(signal <= 0.04045, signal / 12.92, ((signal + 0.055) / 1.055) ** 2.4)
        case "video":
            return signal**VIDEO_GAMMA
        case "pq":
            power = signal ** (1 / 78.84375)
            share = ((power - 0.8359375).clip(min=0) / (18.8515625 - 18.6875 * power)) ** (1 / 0.1593017578125)
            return share * 10_000 / WHITE_NITS
        case "hlg":
            return np.where(
                signal <= 0.5, signal**2 / 3, (np.exp((signal - 0.55991073) / 0.17883277) + 0.28466892) / 12
            )
        case gamma:
            return signal**gamma


def _tone_mapped(light: np.ndarray) -> np.ndarray:
    """FFmpeg's Möbius curve with no peak. A pixel's channels are scaled alike, so that its hue stays."""
    brightest = np.maximum(light.max(axis=-1, keepdims=True), KNEE)
    excess, room = brightest - KNEE, 1 - KNEE
    return light * ((KNEE + room * excess / (excess + room)) / brightest)


def _to_bt709(primaries: Primaries) -> np.ndarray:
    """The matrix from light in these primaries to light in sRGB's. White stays white."""
    return (np.linalg.inv(_to_cones(BT709)) @ _to_cones(primaries)).astype(np.float32)


def _to_cones(primaries: Primaries) -> np.ndarray:
    """The matrix from light in these primaries to the eye's responses, as shares of its responses to their white."""
    x, y = np.reshape(primaries, (4, 2)).T
    cones = _BRADFORD @ np.array([x, y, 1 - x - y])
    relative = cones[:, 1:] / cones[:, :1]
    return relative * np.linalg.solve(relative, np.ones(3))


def spans_colours(primaries: Primaries) -> bool:
    """Whether a file's own numbers describe a white that lies between three different colours."""
    if len(primaries) != len(BT709):
        return False
    try:
        with np.errstate(all="ignore"):
            return bool(np.abs(_to_bt709(primaries)).max() < 10)
    except np.linalg.LinAlgError:
        return False
