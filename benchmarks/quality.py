"""How far the quantized kernels, and llama-server, stray from float32.

    python -m benchmarks.quality MODEL TEXT_FILE --server LLAMA_SERVER_URL --original CHECKPOINT

Shows the mean KL divergence of the next-token distributions, over the tokens that follow each length of context. One
reference is the model's own weights in float32, which leaves only the arithmetic's error. The other, if it is named, is
the checkpoint that the model was quantized from.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import httpx2
import numpy as np
import torch

from core.models.base import Chunk, Model, Run
from core.models.loading import load_model
from core.models.placement import release_memory
from core.system.settings import ModelSettings

LIKELIEST = 1000  # all that the server is asked for; the other tokens count as one
CHUNK = 200

Distribution = dict[int, float]


def distributions(model: Model, tokens: Sequence[int], places: Sequence[int]) -> np.ndarray:
    """Of the token after each of these places."""
    state, rows = model.new_state(), []
    for start in range(0, len(tokens), CHUNK):
        chunk = tokens[start : start + CHUNK]
        wanted = [place - start for place in places if start <= place < start + len(chunk)]
        (output,) = model.step([Run(Chunk(chunk), state, len(chunk) if wanted else 0)])
        rows.append(output.logits[wanted])
    return torch.from_numpy(np.concatenate(rows)).double().softmax(-1).numpy()


def served(url: str, tokens: Sequence[int]) -> Distribution:
    body = {"prompt": tokens, "n_predict": 1, "n_probs": LIKELIEST, "temperature": 0, "logit_bias": [[32, 1000]]}
    reply = httpx2.post(f"{url}/completion", json=body, timeout=1800).raise_for_status().json()
    return {entry["id"]: np.exp(entry["logprob"]) for entry in reply["completion_probabilities"][0]["top_logprobs"]}


def divergence(reference: np.ndarray, other: np.ndarray) -> float:
    p, q = (np.append(x, max(1 - x.sum(), 0)) + 1e-9 for x in (reference, other))
    return float((p * np.log(p / q) - p + q).sum())


def compared(reference: np.ndarray, ours: np.ndarray, theirs: Sequence[Distribution]) -> str:
    """With the server, both are judged over the tokens that it names."""
    if not theirs:
        return f"Mull {np.mean(list(map(divergence, reference, ours))):.2e}"
    pairs = []
    for exact, mulls, other in zip(reference, ours, theirs, strict=True):
        ids = [token for token in other if token < len(exact)]
        pairs.append([divergence(exact[ids], q) for q in (mulls[ids], np.array([other[token] for token in ids]))])
    mull, llama = np.mean(pairs, 0)
    error = np.diff(pairs).std() / np.sqrt(len(pairs)) / llama
    return f"Mull {mull:.2e}, llama-server {llama:.2e}, ratio {mull / llama:.2f} ± {error:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("text", type=Path)
    parser.add_argument("--server", metavar="URL", help="a llama-server with the same GGUF")
    parser.add_argument("--original", metavar="CHECKPOINT")
    parser.add_argument("--pack", type=int)
    parser.add_argument("--contexts", type=int, nargs="+", default=[100, 4000])
    parser.add_argument("--tokens", type=int, default=200, help="how many are scored after each context")
    options = parser.parse_args()

    loaded = load_model(options.model, ModelSettings(device="cpu", pack=options.pack))
    places = [context + step for context in options.contexts for step in range(options.tokens)]
    tokens = loaded.prompts.tokenizer.encode(options.text.read_text(encoding="utf-8"))[: places[-1] + 1]
    if places != sorted(set(places)) or len(tokens) <= places[-1]:
        raise SystemExit("The contexts must rise by at least --tokens, and the text must reach past the last.")
    ours = distributions(loaded.model, tokens, places)
    theirs = [served(options.server, tokens[: place + 1]) for place in places] if options.server else []
    del loaded
    for label, name in (("its own weights", options.model), ("the original", options.original)):
        if name:
            release_memory()
            exact = distributions(load_model(name, ModelSettings(device="cpu", dtype="float32")).model, tokens, places)
            for number, context in enumerate(options.contexts):
                rows = slice(number * options.tokens, (number + 1) * options.tokens)
                print(
                    f"From {label}, at {context} tokens: {compared(exact[rows], ours[rows], theirs[rows])}", flush=True
                )


if __name__ == "__main__":
    main()
