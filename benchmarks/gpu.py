"""Time a Qwen3.5 on an NVIDIA GPU, beside transformers in the same number type: python -m benchmarks.gpu FOLDER"""

import argparse
import time
from contextlib import closing
from dataclasses import replace
from importlib.util import find_spec

import torch

import core
from benchmarks.engine import PLAIN, TOKENS, Transformers, compare
from core import Message, Speed, Stopping

LONG = replace(
    PLAIN, messages=[Message("user", "7" * 4000)], stopping=Stopping(max_tokens=1), speed=Speed(cache_prompt=False)
)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, {'with' if find_spec('fla') else 'without'} flash-linear-attention")
    with closing(core.load(options.folder, device="cuda", dtype="bfloat16", cache_disk=0)) as engine:

        def writing(users: int) -> float:
            start = time.perf_counter()
            for stream in [engine.stream(PLAIN) for _ in range(users)]:
                stream.wait()
            return users * TOKENS / (time.perf_counter() - start)

        def reading() -> float:
            finished = engine.stream(LONG).result().finished
            return finished.usage.prompt_tokens / finished.timings.prompt

        writing(1), writing(4), reading()  # graphs are captured on first use
        theirs = Transformers(options.folder, "cuda", torch.bfloat16)
        compare("Tokens/s written, and transformers'", options.rounds, lambda: writing(1), theirs.writing)
        compare("Tokens/s read, and transformers'", options.rounds, reading, theirs.reading)
        compare("Tokens/s for four users, and for one", options.rounds, lambda: writing(4), lambda: writing(1))


if __name__ == "__main__":
    main()
