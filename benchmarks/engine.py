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

from core import Message, Request, Returns, Sampling, Speed, Stopping, Structure, Thinking
from core.engine.local import LocalEngine
from core.kernels.cpu.backend import CpuBackend
from core.kernels.cpu.vectors import INSTRUCTION_SET
from core.models.families import family_of
from core.models.loading import load_model
from core.models.locate import locate
from core.models.native.loading import read_checkpoint
from core.system.settings import ModelSettings

TOKENS = 64
PLAIN = Request(
    [Message("user", "Tell me a story about the sea.")],
    Sampling(temperature=0),
    Thinking(enable_thinking=False),
    Stopping(max_tokens=TOKENS, ignore_eos=True),
    speed=Speed(no_speculation=True),
)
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


def read_bandwidth(memory: torch.Tensor) -> float:
    """Gigabytes a second, for PyTorch's sum over far more than the caches hold."""
    start = time.perf_counter()
    for _ in range(8):
        memory.sum()
    return 8 * memory.nbytes / (time.perf_counter() - start) / 1e9


def bytes_per_token(name: str) -> int:
    """The packed weights that one token reads."""
    files = locate(name)
    if (family := family_of(files.weights)) is None:
        raise SystemExit(f"{name} runs through transformers, and so has no packed weights to time.")
    checkpoint = read_checkpoint(family, files)
    config, tensors = checkpoint.text, checkpoint.needed(name)
    unread = ("visual.", "mtp.", *(["embed_tokens"] if "lm_head.weight" in tensors else []))
    sizes = {key: CpuBackend().bytes_for(tensor) for key, tensor in tensors.items() if not key.startswith(unread)}
    active = config.num_experts_per_tok / max(config.num_experts, 1)
    return int(sum(size * (active if ".experts." in key else 1) for key, size in sizes.items()))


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
            return lambda: engine.stream(replace(PLAIN, **changes)).result().finished.tokens_per_second

        def context(tokens: int) -> Callable[[], float]:
            return speed(messages=[Message("user", "7" * tokens)])  # each digit is a token

        size, memory, right = bytes_per_token(options.model), torch.ones(2**27), greedy_tokens(engine)
        # Each pair of the reply's tokens leads to a wrong one.
        wrong = [token for pair in pairwise(right) for token in (0, 0, *pair, 0)]
        rows = {
            "GB/s of weights, and of a plain sum": (lambda: speed()() * size / 1e9, lambda: read_bandwidth(memory)),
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
