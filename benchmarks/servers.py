"""Time OpenAI-style servers that hold the same model: python -m benchmarks.servers URL [URL ...]

The servers take turns, and medians are shown. The ratio is the last server's time over the first's.
"""

import argparse
import base64
import io
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2
from PIL import Image

WORDS = ["a", "about", "bread", "cat", "dog", "how", "me", "moon", "my", "of", "river", "sea", "story", "tell", "the"]
LONG_WORDS = 4000  # each is one token
# Byte-level vocabularies keep the capital letters at these ids. Without the bias, random weights write broken UTF-8.
SETTINGS = {
    "model": "default",
    "temperature": 0.7,
    "top_k": 20,
    "ignore_eos": True,
    "logit_bias": dict.fromkeys(range(32, 58), 30),
    "chat_template_kwargs": {"enable_thinking": False},
    "force_disable_sp_run": True,
}


def timed(url: str, tokens: int, *turns: Any) -> float:
    messages = [{"role": ("user", "assistant")[n % 2], "content": turn} for n, turn in enumerate(turns)]
    start = time.perf_counter()
    reply = httpx2.post(
        f"{url}/v1/chat/completions", json=SETTINGS | {"messages": messages, "max_tokens": tokens}, timeout=900
    )
    if reply.raise_for_status().json()["usage"]["completion_tokens"] != tokens:
        raise SystemExit(f"{url} does not honour ignore_eos, so its times cannot be compared.")
    return time.perf_counter() - start


def text(words: int = 8) -> str:
    return " ".join(random.choices(WORDS, k=words))


def new_picture() -> Callable[[], list[Any]]:
    """Gives ever new questions about one picture that no cache has seen."""
    Image.frombytes("RGB", (640, 480), random.randbytes(640 * 480 * 3)).save(file := io.BytesIO(), "JPEG")
    part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"},
    }
    return lambda: [part, {"type": "text", "text": text()}]


def follow_up(url: str) -> float:
    timed(url, 8, first := new_picture()())
    return timed(url, 1, first, text(), text())


def edit(url: str) -> float:
    question = new_picture()
    timed(url, 8, question())
    return timed(url, 1, question())


def long_decode(url: str) -> float:
    """The prompt is cached beforehand, so that only decoding is timed."""
    timed(url, 1, question := text(LONG_WORDS))
    return timed(url, 128, question)


def four(url: str) -> float:
    start = time.perf_counter()
    with ThreadPoolExecutor(4) as users:
        list(users.map(lambda question: timed(url, 64, question), [text() for _ in range(4)]))
    return time.perf_counter() - start


ROWS: dict[str, Callable[[str], float]] = {
    "decode": lambda url: timed(url, 128, text()),
    "prefill": lambda url: timed(url, 1, text(1000)),
    "long_prefill": lambda url: timed(url, 1, text(LONG_WORDS)),
    "long_decode": long_decode,
    "image": lambda url: timed(url, 1, new_picture()()),
    "follow_up": follow_up,
    "edit": edit,
    "four": four,
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    options = parser.parse_args()
    for url in options.urls:
        timed(url, 4, text())
    for row in options.rows:
        rounds = [[ROWS[row](url) for url in options.urls] for _ in range(options.rounds)]
        seconds = [statistics.median(times) for times in zip(*rounds, strict=True)]
        print(
            f"{row:12}",
            *(f"{median:7.2f} s" for median in seconds),
            f"  ratio {seconds[-1] / seconds[0]:.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
