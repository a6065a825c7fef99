"""Any Pillow picture as the RGB bytes that a person would see."""

import math
from typing import NamedTuple

import numpy as np
from PIL import Image


class Size(NamedTuple):
    width: int
    height: int


def at_most(size: Size, side: int, multiple: int = 1) -> Size:
    """The same shape, with no side longer than `side`."""
    scale = min(1, side / max(size))
    return Size(*(math.ceil(length * scale / multiple) * multiple for length in size))


def flattened(image: Image.Image) -> Image.Image:
    """8-bit RGB, with white behind whatever is transparent."""
    if image.mode.startswith("I") or image.mode == "F":
        image = _eight_bits(image)
    if not image.has_transparency_data:
        return image if image.mode == "RGB" else image.convert("RGB")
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


def resized(image: Image.Image, size: Size) -> np.ndarray:
    """[height, width, 3] bytes. PyTorch's antialiased bicubic is the one that transformers' processors use."""
    import torch

    pixels = np.array(flattened(image))
    if image.size == size:
        return pixels
    batch = torch.from_numpy(pixels)[None].permute(0, 3, 1, 2)
    scaled = torch.nn.functional.interpolate(batch, (size.height, size.width), mode="bicubic", antialias=True)
    return scaled[0].permute(1, 2, 0).contiguous().numpy()
