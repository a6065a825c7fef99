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


def write_show(path, picture_at, seconds, *, rate=2, key_every=20, size=(128, 72), more_keys=()):
    """`picture_at` gives the pixels for a time. Key frames come only every so many frames, whatever happens."""
    with av.open(str(path), "w") as container:
        options = {"g": str(key_every), "sc_threshold": "0", "preset": "veryfast", "forced-idr": "1"}
        stream = container.add_stream("libx264", rate=rate, options=options)
        stream.width, stream.height = size
        for number in range(seconds * rate):
            frame = av.VideoFrame.from_ndarray(picture_at(number / rate), format="rgb24")
            if number in more_keys:
                frame.pict_type = av.video.frame.PictureType.I
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def write_sound(path, samples, codec, rate=16000):
    with av.open(str(path), "w") as container:
        stream = container.add_stream(codec, rate=48000 if codec == "libopus" else rate, layout="mono")
        frame = av.AudioFrame.from_ndarray(np.float32(samples)[None], "fltp", "mono")
        frame.sample_rate, frame.pts = rate, 0
        container.mux([*stream.encode(frame), *stream.encode()])
    return path


def combined(path, *sources):
    """The tracks of several files in one, as they are."""
    with av.open(str(path), "w") as container:
        inputs = [av.open(str(source)) for source in sources]
        tracks = [container.add_stream_from_template(source.streams[0]) for source in inputs]
        for source, track in zip(inputs, tracks, strict=True):
            for packet in source.demux(source.streams[0]):
                if packet.size:
                    packet.stream = track
                    container.mux(packet)
            source.close()
    return path


SLIDE = (2233, 2243)


def lecture(time):
    """A speaker who never keeps still, beside a slide that gains one line of text for ten seconds."""
    pixels = np.full((72, 128, 3), 230, np.uint8)
    pixels[48:, 96:] = np.random.default_rng(int(time)).integers(0, 255, (4, 4, 3)).repeat(6, 0).repeat(8, 1)
    if SLIDE[0] <= time < SLIDE[1]:
        pixels[20:23, 10:70] = 60
    return pixels
