"""Time the refusal of input past each limit, on a server with 1 GB to spare: python -m benchmarks.limits"""

import base64
import io
import json
import struct
import time
import wave
import zipfile
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from http.client import HTTPConnection
from typing import Any

import av
import httpx2
import pypdfium2
from PIL import Image

from benchmarks.process import running

SPARE_BYTES, CHAT = 1_000_000_000, "/v1/chat/completions"
HELLO = [{"role": "user", "content": "Hello"}]


@dataclass(frozen=True)
class Refusal:
    what: str
    seconds: float
    said: str
    wanted: str


def _png(side: int) -> bytes:
    """A few kilobytes of one colour."""
    packer, row = zlib.compressobj(1), bytes(1 + (side + 7) // 8)
    pixels = b"".join(packer.compress(row) for _ in range(side)) + packer.flush()
    chunks = (b"IHDR" + struct.pack(">IIBBBBB", side, side, 1, 0, 0, 0, 0), b"IDAT" + pixels, b"IEND")
    framed = (struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body)) for body in chunks)
    return b"\x89PNG\r\n\x1a\n" + b"".join(framed)


def _clip(frames: int, side: int) -> bytes:
    """One picture, over and over."""
    with av.open(file := io.BytesIO(), "w", "mov") as container:
        stream, picture = container.add_stream("png", 30), _png(side)
        assert isinstance(stream, av.VideoStream)
        stream.width, stream.height, stream.pix_fmt = 16, 16, "monob"
        for number in range(frames):
            packet = av.Packet(picture)
            packet.stream, packet.pts, packet.dts, packet.time_base = stream, number, number, 1 / stream.average_rate  # type: ignore[operator, assignment]
            container.mux(packet)
    return file.getvalue()


def _long_clip() -> bytes:
    """A bare stream, which does not say how many frames it has."""
    with av.open(file := io.BytesIO(), "w", "h264") as container:
        stream = container.add_stream("libx264", 30)
        stream.width = stream.height = 16
        first, later = (av.VideoFrame.from_image(Image.new("RGB", (16, 16))) for _ in range(2))
        packets = [bytes(packet) for frame in (first, later, None) for packet in stream.encode(frame)]
    return file.getvalue() + packets[0] + packets[1] * 1_000_001


def _animation() -> bytes:
    head = b"GIF89a" + struct.pack("<HHBBB", 8000, 8000, 0x80, 0, 0) + bytes(6)
    return head + (b"," + struct.pack("<HHHHB", 0, 0, 1, 1, 0) + b"\x02\x02\x44\x01\0") * 200 + b";"


def _pdf(pages: int) -> bytes:
    document = pypdfium2.PdfDocument.new()
    for _ in range(pages):
        document.new_page(100, 100)
    document.save(file := io.BytesIO())
    return file.getvalue()


def _office(folder: str, part: str, piece: bytes, times: int) -> bytes:
    with zipfile.ZipFile(file := io.BytesIO(), "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:
        archive.writestr("[Content_Types].xml", "")
        with archive.open(f"{folder}/{part}", "w") as member:
            for _ in range(times):
                member.write(piece)
    return file.getvalue()


def _long_sound() -> bytes:
    """Thirteen hours of silence, at ten samples a second."""
    with wave.open(file := io.BytesIO(), "w") as sound:
        sound.setparams((1, 1, 10, 0, "NONE", ""))
        sound.writeframes(bytes(13 * 36_000))
    return file.getvalue()


def _with_file(name: str, file: bytes) -> dict[str, Any]:
    part = {"type": "file", "file": {"filename": name, "file_data": base64.b64encode(file).decode()}}
    return {"messages": [{"role": "user", "content": [part]}]}


def _about(file: bytes) -> dict[str, Any]:
    return {"messages": [{"role": "user", "content": [{"type": "image", "image": base64.b64encode(file).decode()}]}]}


def _bodies() -> Iterator[tuple[str, dict[str, Any] | str, str]]:
    yield "a picture's pixels", _about(_png(17_000)), "260 megapixels"
    yield "an animation's pixels", _about(_animation()), "too long an animation"
    yield "a frame's pixels", _about(_clip(2, 9000)), "70 megapixels"
    yield "frames", _about(_long_clip()), "250,000 frames"
    yield "a sound's hours", _with_file("a.wav", _long_sound()), "12:00:00"
    yield "an unpacked zip", _with_file("a.pptx", _office("ppt", "a.bin", bytes(10**6), 301)), "300 MB"
    yield "a docx's markup", _with_file("a.docx", _office("word", "document.xml", b"<p/>" * 10**6, 6)), "20 MB"
    cells = _office("xl", "worksheets/sheet1.xml", b"<c><v>1</v></c>" * 10**5, 100)
    yield "cells", _with_file("a.xlsx", cells), "500,000 cells"
    yield "a request's size", " " * 200_000_001, "200 MB"
    yield "a request's values", json.dumps({"messages": [[]] * 5_000_000}), "500,000 commas"
    yield "wrong messages", {"messages": [0] * 499_000}, "messages.0"
    yield "wrong parts", {"messages": [{"role": "user", "content": [0] * 499_000}]}, "messages.0.content"
    yield "wrong stops", {"messages": HELLO, "stop": [0] * 499_000}, "stop"
    yield "wrong biases", {"messages": HELLO, "logit_bias": dict.fromkeys(range(499_000), "x")}, "logit_bias"
    yield "depth", '{"messages":' + "[" * 100 + "]" * 100 + "}", "64 deep"
    yield "great depth", '{"messages":' + "[" * 400_000 + "]" * 400_000 + "}", "64 deep"
    yield "a prompt's length", {"messages": [{"role": "user", "content": "word " * 20_000_000}]}, "context"
    yield "many messages", {"messages": HELLO * 150_000}, "messages"
    yield "a schema's size", {"messages": HELLO, "json_schema": {"const": "a" * 1_000_001}}, "1,000,000"
    yield "texts to bias", {"messages": HELLO, "logit_bias": {"word " * 20_000_000: 1}}, "100,000 characters"
    yield "n", {"messages": HELLO, "n": 65}, "64"
    yield "beams", {"messages": HELLO, "num_beams": 17}, "16"


def refusals(address: str) -> Iterator[Refusal]:
    with httpx2.Client(base_url=address, timeout=120, headers={"Content-Type": "application/json"}) as http:

        def timed(what: str, path: str, content: str, wanted: str) -> Refusal:
            start, response = time.perf_counter(), http.post(path, content=content)
            said = response.text if response.is_client_error else f"HTTP {response.status_code}"
            return Refusal(what, time.perf_counter() - start, said, wanted)

        for what, body, wanted in _bodies():
            yield timed(what, CHAT, body if isinstance(body, str) else json.dumps(body), wanted)
        yield timed("text to tokenize", "/tokenize", json.dumps({"content": "a " * 50_000_000}), "2,000,000 characters")
        tray = http.post("/page/bench/trays").json()
        http.post(f"/page/bench/trays/{tray}/files?path=long.pdf", content=_pdf(1001))
        order = {"kind": "inspect", "tray": tray, "variants": [{}]}
        yield timed("a PDF's pages", "/page/bench/preview", json.dumps(order), "1,000 pages")
    start, connection = time.perf_counter(), HTTPConnection(address.removeprefix("http://"))
    connection.request("POST", "/gradio_api/upload", headers={"Content-Length": str(8 * 10**9 + 1)})
    said = connection.getresponse().read().decode()
    connection.close()
    yield Refusal("an upload's size", time.perf_counter() - start, said, "8,000 MB")


def main() -> None:
    with running() as mull:
        mull.cap_memory(SPARE_BYTES)
        for refusal in refusals(mull.address):
            outcome = "refused" if refusal.wanted in refusal.said else refusal.said[:200]
            print(f"{refusal.what:24}{refusal.seconds:6.2f} s  {outcome}")


if __name__ == "__main__":
    main()
