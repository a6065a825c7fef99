"""Pictures as files, and as the model gets them."""

import io

import numpy as np
from PIL import Image, ImageCms

from core import Attachment
from core.media.loader import open_media


def saved(image, kind, **options):
    buffer = io.BytesIO()
    (image if isinstance(image, Image.Image) else Image.fromarray(image)).save(buffer, kind, **options)
    return buffer.getvalue()


def seen(data):
    picture = open_media(Attachment(data, "picture.txt"))
    return picture.pixels(picture.size).astype(int)


def managed(image, profile, mode="RGB"):
    srgb = ImageCms.createProfile("sRGB")
    return np.array(ImageCms.profileToProfile(image.convert(mode), io.BytesIO(profile), srgb, outputMode="RGB"))
