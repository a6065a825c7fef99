"""Any Pillow picture as the RGB bytes that a person would see."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image

from core.media.colour import ColourSpace

HUGE_PIXELS = 50_000_000  # a larger picture is first shrunk in a way that needs less memory


class Size(NamedTuple):
    width: int
    height: int


def at_most(size: Size, side: int, multiple: int = 1) -> Size:
    """The same shape, with no side longer than `side`."""
    scale = min(1, side / max(size))
    return Size(*(math.ceil(length * scale / multiple) * multiple for length in size))


def _flattened(image: Image.Image) -> Image.Image:
    """8-bit RGB or CMYK, with white behind whatever is transparent."""
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode in ("RGB", "CMYK") else image.convert("RGB")
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    white = Image.new("RGB", image.size, "white")
    white.paste(image, mask=image)
    return white


def _eight_bits(image: Image.Image) -> Image.Image:
    """Pillow would clip deep greys to white. 32-bit modes state no range, so the usual one that holds them is taken."""
    values = np.nan_to_num(np.asarray(image, np.float32), posinf=0, neginf=0)
    peak = float(values.max())
    white = 65535 if image.mode.startswith("I;16") else next((top for top in (1, 255, 65535) if peak <= top), peak)
    grey = (values * (255 / white)).round().clip(0, 255)
    if "transparency" in image.info:
        grey[values == image.info["transparency"]] = 255
    return Image.fromarray(grey.astype(np.uint8))


def resized(image: Image.Image, size: Size, colours: ColourSpace | None = None) -> np.ndarray:
    """[height, width, 3] bytes of sRGB. Colours are converted last, when the pixels are few."""
    image = _flattened(image)
    if image.width * image.height > HUGE_PIXELS:
        image = image.reduce(max(min(image.size) // (2 * max(size)), 1))
    if image.size != size:
        image = _scaled(image, size)
    if colours:
        image = colours.to_srgb(image)
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _scaled(image: Image.Image, size: Size) -> Image.Image:
    """Antialiased bicubic, to the very bytes that transformers' processors give. Pillow's differ by 1 or 2."""
    if image.width != size.width:
        image = _with_height(image.transpose(Image.Transpose.TRANSPOSE), size.width).transpose(
            Image.Transpose.TRANSPOSE
        )
    return image if image.height == size.height else _with_height(image, size.height)


def _with_height(image: Image.Image, height: int) -> Image.Image:
    """Each new row is a sum of old ones, by weights that are rounded to 16 bits."""
    scale = image.height / height
    stretch = max(scale, 1)
    centres = (np.arange(height)[:, None] + 0.5) * scale
    rows = np.maximum((centres - 2 * stretch + 0.5).astype(int), 0) + np.arange(2 * math.ceil(2 * stretch) + 1)
    x = abs(rows + 0.5 - centres) / stretch
    weights = np.where(x < 1, (1.5 * x - 2.5) * x * x + 1, ((2.5 - 0.5 * x) * x - 4) * x + 2)
    weights *= (x < 2) & (rows < image.height)
    weights /= weights.sum(1, keepdims=True)
    bits = next((bits for bits in range(22) if int(0.5 + weights.max() * 2 ** (bits + 1)) >= 2**15), 22)
    whole = np.trunc(weights * 2**bits + np.copysign(0.5, weights)).astype(np.int32)
    pixels = np.asarray(image).reshape(image.height, -1)
    out = np.empty((height, pixels.shape[1]), np.uint8)
    for row, first in enumerate(rows[:, 0]):
        block = pixels[first : first + whole.shape[1]]
        out[row] = ((np.einsum("r,rx->x", whole[row, : len(block)], block) + 2 ** (bits - 1)) >> bits).clip(0, 255)
    return Image.frombytes(image.mode, (image.width, height), out.tobytes())
