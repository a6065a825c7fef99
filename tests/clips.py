"""Clips whose frames say which they are."""

from fractions import Fraction

import av
import numpy as np

BITS = 16


def numbered(number, size=(64, 32)):
    """The number's bits as black and white squares, in two rows."""
    bits = (number >> np.arange(BITS) & 1).reshape(2, 8) * 255
    return np.kron(bits, np.ones((size[1] // 2, size[0] // 8))).astype(np.uint8)[..., None].repeat(3, -1)


def number_of(pixels):
    height, width, _ = pixels.shape
    bits = pixels[height // 4 :: height // 2, width // 16 :: width // 8, 0].flatten() > 127
    return int((bits << np.arange(BITS)).sum())


def write_clip(path, count=None, *, rate=30, times=None, end=None, codec="libx264", size=(64, 32), sound=0, **options):
    """`times` are in seconds, and the last frame is held until `end`. `sound` is True, or a length in seconds."""
    with av.open(str(path), "w", options=options) as container:
        stream = container.add_stream(
            codec, rate=rate, options={"g": "48", "sc_threshold": "0"} if codec == "libx264" else {}
        )
        stream.width, stream.height = size
        unit = Fraction(1, 1000 if times else rate)
        stream.codec_context.time_base = unit
        if sound:
            audio = container.add_stream("aac", rate=8000, layout="mono")
            samples = 8000 * count // rate if sound is True else 8000 * sound
            silence = av.AudioFrame.from_ndarray(np.zeros((1, samples), np.float32), "fltp", "mono")
            silence.sample_rate, silence.pts = 8000, 0
            container.mux([*audio.encode(silence), *audio.encode()])
        packets = []
        for number, stamp in enumerate([round(time * 1000) for time in times] if times else range(count)):
            frame = av.VideoFrame.from_ndarray(numbered(number, size), format="rgb24")
            frame.pts, frame.time_base = stamp, unit
            packets += stream.encode(frame)
        packets += stream.encode()
        if end:
            last = max(packets, key=lambda packet: packet.pts)
            last.duration = round(end / unit) - last.pts
        container.mux(packets)
    return path
