"""A video's decoded frame as a player shows it: deinterlaced, cropped, turned, and with square pixels."""

import io
import math
import re
import struct
from dataclasses import dataclass
from fractions import Fraction
from typing import NamedTuple

import av
import numpy as np
from av.filter import Graph
from av.sidedata.sidedata import Type
from av.video.reformatter import Interpolation
from av.video.stream import VideoStream
from PIL import Image, ImageOps

from core.media.colour import ColourTags, Profile
from core.media.pixels import Size, resized


class Margins(NamedTuple):
    left: int = 0
    top: int = 0
    right: int = 0
    bottom: int = 0


# The scaler's quick way rounds down, which shows with HDR's curves and with linear light.
_EXACT = Interpolation.BILINEAR | Interpolation.ACCURATE_RND | Interpolation.FULL_CHR_H_INT
_UNKNOWN_MATRICES = {8: "YCgCo", 10: "constant luminance", 11: "SMPTE 2085", 13: "constant luminance", 14: "ICtCp"}
_UNKNOWN_MATRICES |= {15: "Dolby Vision's IPT", 16: "YCgCo", 17: "YCgCo"}  # by H.273's codes
_UNSPECIFIED = 2
_CROP_ELEMENTS = (b"\x54\xcc", b"\x54\xbb", b"\x54\xdd", b"\x54\xaa")  # Matroska's, in the order of `Margins`


@dataclass(frozen=True)
class Display:
    """What a video says about how it is to be shown. The steps are taken in the order of the fields."""

    stored: Size
    interlaced: bool
    crop: Margins
    pixel_aspect: Fraction
    mirrored: bool
    angle: int  # degrees counterclockwise
    profile: Profile | None
    hdr: bool

    @classmethod
    def of(cls, stream: VideoStream, first: av.VideoFrame) -> "Display":
        side_data = {kind: bytes(entry) for kind, entry in first.side_data.items()}
        mirrored, angle = _orientation(side_data.get(Type.DISPLAYMATRIX))
        return cls(
            stored=Size(first.width, first.height),
            interlaced=first.interlaced_frame,
            crop=_container_crop(stream),
            pixel_aspect=stream.sample_aspect_ratio or Fraction(1),
            mirrored=mirrored,
            angle=angle,
            profile=Profile(side_data[Type.ICC_PROFILE]) if Type.ICC_PROFILE in side_data else None,
            hdr=_tags(first).hdr,
        )

    @property
    def size(self) -> Size:
        width = max(round((self.stored.width - self.crop.left - self.crop.right) * self.pixel_aspect), 1)
        height = max(self.stored.height - self.crop.top - self.crop.bottom, 1)
        return Size(height, width) if self.angle % 180 == 90 else Size(width, height)

    @property
    def ordinary(self) -> bool:
        """Whether it asks only for what all browsers do."""
        return not (self.interlaced or any(self.crop) or self.mirrored or self.angle % 90 or self.profile or self.hdr)

    def pixels(self, frame: av.VideoFrame, size: Size) -> np.ndarray:
        image = _image(_deinterlaced(frame) if frame.interlaced_frame else frame)
        if any(self.crop) and self.crop.left + self.crop.right < image.width:
            image = ImageOps.crop(image, self.crop)
        if self.mirrored:
            image = ImageOps.mirror(image)
        if self.angle:
            image = image.rotate(self.angle, Image.Resampling.BILINEAR, expand=self.angle % 90 == 0)
        return resized(image, size, self.profile or _tags(frame))


def unknown_colours(stream: VideoStream, first: av.VideoFrame) -> str | None:
    """Names a way of storing colours that FFmpeg's scaler cannot undo."""
    kinds = {kind.name for kind in first.side_data}
    is_dolby = stream.codec_tag in ("dvhe", "dvh1", "dvav", "dva1") or any(kind.startswith("DOVI") for kind in kinds)
    if is_dolby and first.colorspace == _UNSPECIFIED:  # the other profiles lie on top of an ordinary picture
        return "Dolby Vision profile 5"
    return None if first.format.is_rgb else _UNKNOWN_MATRICES.get(first.colorspace)


def _tags(frame: av.VideoFrame) -> ColourTags:
    return ColourTags.from_codes(frame.color_primaries, frame.color_trc)


def _orientation(matrix: bytes | None) -> tuple[bool, int]:
    """Whether a display matrix mirrors the picture from left to right, and the angle by which it then turns it."""
    if matrix is None:
        return False, 0
    a, b, _, c, d, *_ = struct.unpack("9i", matrix)
    mirrored = a * d < b * c
    if mirrored:
        a, b = -a, -b
    return mirrored, round(math.degrees(math.atan2(-b, a))) % 360


def _container_crop(stream: VideoStream) -> Margins:
    """The margins that an MP4's clean aperture or a Matroska track cuts off. A codec's own crop is the decoder's job.

    FFmpeg reads them, but PyAV has no way to ask for them. So FFmpeg writes them into an empty Matroska file.
    """
    file = io.BytesIO()
    try:
        with av.open(file, "w", "matroska", options={"fflags": "bitexact", "write_crc32": "0"}) as empty:
            empty.add_stream_from_template(stream, opaque=True)
            empty.start_encoding()
    except (av.FFmpegError, ValueError):  # Matroska cannot hold this codec
        return Margins()
    header = file.getvalue().partition(b"\x63\xa2")[0]  # the codec's own bytes follow, and may look like anything
    found = (re.search(element + b"(?:\x81(.)|\x82(..))", header, re.DOTALL) for element in _CROP_ELEMENTS)
    return Margins(*(int.from_bytes(match[1] or match[2]) if match else 0 for match in found))


def _deinterlaced(frame: av.VideoFrame) -> av.VideoFrame:
    graph = Graph()
    source = graph.add(
        "buffer",
        video_size=f"{frame.width}x{frame.height}",
        pix_fmt=frame.format.name,
        colorspace=str(frame.colorspace),
        range=str(frame.color_range),
        time_base="1",
    )
    graph.link_nodes(source, graph.add("yadif"), graph.add("buffersink")).configure()
    graph.vpush(frame)
    graph.vpush(None)
    return graph.vpull()


def _image(frame: av.VideoFrame) -> Image.Image:
    """The frame in RGB, by its own matrix and range, and with its transparency if it has any."""
    transparent = frame.format.has_palette or any(component.is_alpha for component in frame.format.components)
    layout = "rgba" if transparent else "rgb24"
    try:
        pixels = frame.to_ndarray(
            format=layout, interpolation=_EXACT if _tags(frame).curve in ("pq", "hlg", 1.0) else None
        )
    except (av.FFmpegError, OSError):  # a code that names no matrix
        pixels = frame.to_ndarray(format=layout, src_colorspace="ITU709")
    if transparent and not pixels[..., 3].any():  # screen recorders leave the fourth channel empty
        pixels = pixels[..., :3]
    return Image.fromarray(pixels)
