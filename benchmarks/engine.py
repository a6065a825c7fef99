"""Time a model inside the engine, on the CPU: python -m benchmarks.engine MODEL

Each ratio is the median over rounds in which its two sides take turns, since a shared machine's speed drifts.
"""

import argparse
import re
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

from core import Message, Returns, Sampling, Speed, Structure
from core.bench.doctor import memory_bandwidth, story, tokens_per_second
from core.engine.local import LocalEngine
from core.kernels.cpu.processor import INSTRUCTION_SET
from core.models.loading import load_model
from core.models.placement import CPU
from core.system.settings import ModelSettings

TOKENS = 64
PLAIN = story(TOKENS)
WARM = Sampling(temperature=0.7, presence_penalty=0, seed=1)
PENALTIES = Sampling(
    presence_penalty=1.5, frequency_penalty=0.5, repetition_penalty=1.2, no_repeat_ngram_size=3,
    bad_words_list=tuple((token, token) for token in range(500)),
)  # fmt: skip
PERSON = {"name": {"type": "string", "maxLength": 40}, "age": {"type": "integer", "minimum": 0, "maximum": 120}}
PEOPLE = {"type": "array", "minItems": TOKENS, "items": {"type": "object", "properties": PERSON, "required": [*PERSON]}}
BINDING: dict[str, dict[str, Any]] = {
    "a schema": {"sampling": WARM, "structure": Structure(json_schema=PEOPLE)},
    "every penalty": {"sampling": PENALTIES.over(WARM)},
}


def compare(label: str, rounds: int, speed: Callable[[], float], baseline: Callable[[], float]) -> None:
    pairs = [(speed(), baseline()) for _ in range(rounds)]
    ours, theirs = (statistics.median(side) for side in zip(*pairs, strict=True))
    print(
        f"{label:42} {ours:6.1f} against {theirs:6.1f}   ratio {statistics.median(a / b for a, b in pairs):.2f}",
        flush=True,
    )


def greedy_tokens(engine: LocalEngine) -> list[int]:
    return [
        token.id for token in engine.stream(replace(PLAIN, returns=Returns(return_output_ids=True))).result().tokens
    ]


def transformers_speed(folder: str) -> Callable[[], float]:
    import transformers

    model: Any = transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        model.generate(torch.arange(16)[None], min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False)
        return time.perf_counter() - start

    seconds(1)
    return lambda: 16 / (seconds(17) - seconds(1))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--transformers", metavar="FOLDER", help="the same model as safetensors, to compare with")
    parser.add_argument("--only", default="", metavar="PATTERN", help="run only the rows whose labels match")
    options = parser.parse_args()
    settings = ModelSettings(device="cpu", cache_disk=0)
    loaded = load_model(options.model, settings)
    print(f"{loaded.name}, {INSTRUCTION_SET} kernels")
    with closing(LocalEngine(loaded, settings)) as engine:

        def speed(**changes: Any) -> Callable[[], float]:
            return lambda: tokens_per_second(engine, replace(PLAIN, **changes))

        def context(tokens: int) -> Callable[[], float]:
            return speed(messages=[Message("user", "7" * tokens)])  # each digit is a token

        size = loaded.bytes_per_token
        right = greedy_tokens(engine)
        # Each pair of the reply's tokens leads to a wrong one.
        wrong = [token for pair in pairwise(right) for token in (0, 0, *pair, 0)]
        rows = {
            "GB/s of weights, and of a plain sum": (
                lambda: speed()() * size / 1e9,
                lambda: memory_bandwidth(CPU) / 1e9,
            ),
            "Tokens/s at 8,000 of context, and at 100": (context(8000), context(100)),
            "Tokens/s with right advice, and with none": (
                speed(speed=Speed(draft_token_ids=tuple(right))),
                speed(),
            ),
            "Tokens/s with wrong advice, and with none": (
                speed(speed=Speed(draft_token_ids=tuple(wrong))),
                speed(),
            ),
        }
        rows |= {
            f"Tokens/s with {name}, and without": (speed(**binding), speed(sampling=WARM))
            for name, binding in BINDING.items()
        }
        for label, sides in rows.items():
            if re.search(options.only, label):
                compare(label, options.rounds, *sides)
        if options.transformers:
            theirs = transformers_speed(options.transformers)
            compare("Tokens/s, and transformers' in float32", options.rounds, speed(), theirs)


if __name__ == "__main__":
    main()
