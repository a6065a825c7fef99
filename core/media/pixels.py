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
    """PyTorch's antialiased bicubic is the one that transformers' processors use."""
    import torch

    batch = torch.from_numpy(np.array(image))[None].permute(0, 3, 1, 2)
    scaled = torch.nn.functional.interpolate(batch, (size.height, size.width), mode="bicubic", antialias=True)
    return Image.frombytes(image.mode, size, scaled[0].permute(1, 2, 0).numpy().tobytes())
