"""Time a model on the GPU: python -m benchmarks.gpu MODEL [--transformers 2B]

Each figure is the median of three rounds, after one that compiles and captures what it needs.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import replace
from itertools import pairwise
from typing import Any

import torch

import core
from benchmarks import shaped
from core import Message, Returns, Sampling, Speed
from core.bench.doctor import memory_bandwidth, story, tokens_per_second
from core.engine.base import Engine

TOKENS = 256
GPU = "cuda"
GREEDY = story(TOKENS)
SAMPLED = replace(GREEDY, sampling=Sampling(temperature=0.7, top_k=20, top_p=0.8, presence_penalty=1.5))


def median(measure: Callable[[], float]) -> float:
    measure()
    return statistics.median(measure() for _ in range(3))


def prefill_speed(engine: Engine, tokens: int) -> float:
    request = replace(story(1), messages=[Message("user", "7" * tokens)], speed=Speed(cache_prompt=False))
    finished = engine.stream(request).result().finished
    return finished.usage.prompt_tokens / finished.timings.prompt


def speed_together(engine: Engine, users: int) -> float:
    start = time.perf_counter()
    for stream in [engine.stream(SAMPLED) for _ in range(users)]:
        stream.result()
    return users * TOKENS / (time.perf_counter() - start)


def measures(engine: Engine) -> dict[str, Callable[[], float]]:
    """Each gives tokens a second."""
    reply = engine.stream(replace(GREEDY, returns=Returns(return_output_ids=True))).result()
    right = tuple(token.id for token in reply.tokens)
    wrong = tuple(token for pair in pairwise(right) for token in (0, 0, *pair, 0))  # each pair leads to a wrong token

    def decoding(**changes: Any) -> Callable[[], float]:
        return lambda: tokens_per_second(engine, replace(GREEDY, **changes))

    return {
        "Decoding": lambda: tokens_per_second(engine, SAMPLED),
        "Decoding after 8,000 tokens": decoding(messages=[Message("user", "7" * 8000)], sampling=SAMPLED.sampling),
        "Decoding when every draft is right": decoding(speed=Speed(draft_token_ids=right)),
        "Decoding when no draft is": decoding(speed=Speed(draft_token_ids=wrong)),
        "Four users together": lambda: speed_together(engine, 4),
        "Eight users together": lambda: speed_together(engine, 8),
        "Prefill of 100 tokens": lambda: prefill_speed(engine, 100),
        "Prefill of 4,000 tokens": lambda: prefill_speed(engine, 4000),
    }


def transformers_speed(size: shaped.Size) -> float:
    """Of a model with these shapes and random weights in bfloat16, as a plain install runs it."""
    import transformers

    config = transformers.AutoConfig.for_model(
        "qwen3_5_text",
        vocab_size=shaped.VOCABULARY,
        hidden_size=size.width,
        intermediate_size=size.inner,
        num_hidden_layers=size.layers,
        num_attention_heads=size.heads,
        num_key_value_heads=size.key_heads,
        linear_num_value_heads=size.delta_heads,
        tie_word_embeddings=size.tied,
    )
    with torch.device(GPU):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).eval()

    def seconds(tokens: int) -> float:
        start = time.perf_counter()
        prompt = torch.arange(16, device=GPU)[None]
        model.generate(prompt, min_new_tokens=tokens, max_new_tokens=tokens, do_sample=False).cpu()
        return time.perf_counter() - start

    seconds(2)
    return median(lambda: 32 / (seconds(33) - seconds(1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--transformers", choices=["0.8B", "2B", "4B", "9B"], help="the shapes to compare with")
    parser.add_argument("--gpu-kernels", default="auto")
    parser.add_argument("--only", default="", metavar="TEXT", help="run only the rows whose labels end so")
    options = parser.parse_args()
    bandwidth = memory_bandwidth(GPU)
    print(f"{torch.cuda.get_device_name()}, {bandwidth / 1e9:.0f} GB/s, PyTorch {torch.__version__}")
    with closing(core.load(options.model, device="cuda", gpu_kernels=options.gpu_kernels, cache_disk=0)) as engine:
        print(f"{engine.info.name} on {engine.info.runtime}, {torch.cuda.memory_allocated() / 1e9:.2f} GB")
        speeds = {}
        for label, measure in measures(engine).items():
            if label == "Decoding" or label.endswith(options.only):
                speeds[label] = median(measure)
                print(f"{label:36} {speeds[label]:8.0f} tokens/s", flush=True)
    if size := engine.info.bytes_per_token:
        print(
            f"Decoding reads {size / 1e9:.2f} GB a token: {speeds['Decoding'] * size / bandwidth:.0%} of the bandwidth"
        )
    if options.transformers:
        theirs = transformers_speed(shaped.SIZES[options.transformers])
        print(f"transformers decodes {theirs:.0f} tokens/s: Mull is {speeds['Decoding'] / theirs:.1f} times as fast")


if __name__ == "__main__":
    main()
