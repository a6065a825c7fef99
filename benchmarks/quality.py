"""How far the packed kernels, and llama-server, stray from float32 on the same GGUF's weights.

    python -m benchmarks.quality MODEL.gguf LLAMA_SERVER_URL TEXT_FILE

Shows the mean KL divergence of the next-token distributions, over the first tokens of the text.
"""

import argparse
from pathlib import Path

import httpx2
import numpy as np
import torch

from core.models.base import Chunk, LoadedModel, Run
from core.models.loading import load_model
from core.settings import ModelSettings

LIKELIEST = 1000  # all that the server is asked for; the other tokens count as one


@torch.inference_mode()
def distributions(loaded: LoadedModel, tokens: list[int]) -> np.ndarray:
    logits = loaded.model.step([Run(Chunk(tokens), loaded.model.new_state(), len(tokens))])[0].logits
    return torch.from_numpy(logits).double().softmax(-1).numpy()


def served(url: str, tokens: list[int]) -> dict[int, float]:
    body = {"prompt": tokens, "n_predict": 1, "n_probs": LIKELIEST, "temperature": 0, "logit_bias": [[32, 1000]]}
    reply = httpx2.post(f"{url}/completion", json=body, timeout=900).raise_for_status().json()
    return {entry["id"]: np.exp(entry["logprob"]) for entry in reply["completion_probabilities"][0]["top_logprobs"]}


def divergence(reference: np.ndarray, other: np.ndarray) -> float:
    p, q = (np.append(x, max(1 - x.sum(), 0)) + 1e-9 for x in (reference, other))
    return float((p * np.log(p / q) - p + q).sum())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("url")
    parser.add_argument("text", type=Path)
    parser.add_argument("--tokens", type=int, default=300)
    options = parser.parse_args()
    exact, packed = (
        load_model(options.model, ModelSettings(device="cpu", dtype=dtype)) for dtype in ("float32", "auto")
    )
    tokens = exact.prompts.tokenizer.encode(options.text.read_text(encoding="utf-8"))[: options.tokens]
    reference, ours, found = distributions(exact, tokens), distributions(packed, tokens), []
    for place in range(len(tokens)):
        theirs = {token: p for token, p in served(options.url, tokens[: place + 1]).items() if token < ours.shape[1]}
        ids = list(theirs)
        found.append(
            [divergence(reference[place, ids], q) for q in (ours[place, ids], np.array(list(theirs.values())))]
        )
    mull, llama = np.mean(found, 0)
    print(f"KL divergence from float32: Mull {mull:.2e}, llama-server {llama:.2e}, ratio {mull / llama:.2f}")


if __name__ == "__main__":
    main()
