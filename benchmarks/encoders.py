"""Hold an embedder and a reranker to sentence-transformers in float32, and race it: python -m benchmarks.encoders"""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import sentence_transformers as theirs

from core.models.encoders import CrossEncoder, SentenceEncoder
from core.request.events import silent
from core.system.paths import ASSETS
from core.system.settings import ModelSettings

WORDS = (ASSETS.parent / "docs" / "chat.md").read_text("utf-8").split()
QUERY = "How do I stop a reply?"


def texts(words: int, count: int) -> list[str]:
    return [" ".join(WORDS[9 * number :][: words + number % 16 * words // 32]) for number in range(count)]


def raced(label: str, *runs: Callable[[], Any]) -> list[np.ndarray]:
    results, seconds = [np.array(run()) for run in runs], np.zeros((3, len(runs)))
    for turn, place in np.ndindex(seconds.shape):
        start = time.perf_counter()
        runs[place]()
        seconds[turn, place] = time.perf_counter() - start
    mull, peer = map(statistics.median, seconds.T)
    print(f"{label:22} {mull:6.3f} s, {peer:6.3f} s: {peer / mull:.2f} times as fast; ", end="")
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--embedder", default=(settings := ModelSettings()).embedding_model)
    parser.add_argument("--reranker", default=settings.rerank_model)
    options = parser.parse_args()
    exact: dict[str, Any] = {"device": "cpu", "model_kwargs": {"dtype": "float32"}}
    embedder, peer = (
        SentenceEncoder(options.embedder, settings, silent),
        theirs.SentenceTransformer(options.embedder, **exact),
    )

    def embedded(inputs: list[str]) -> list[np.ndarray]:
        return [rows[0] for rows, _ in embedder.embed([[text] for text in inputs], None)]

    for words, count in ((10, 1), (10, 128), (100, 64)):
        inputs = texts(words, count)
        vectors = raced(f"{count} of {words} words", partial(embedded, inputs), partial(peer.encode, inputs))
        ours, wanted = (rows / np.linalg.norm(rows, axis=1, keepdims=True) for rows in vectors)
        print(f"least cosine {(ours * wanted).sum(1).min():.6f}")
    ranker, judge = CrossEncoder(options.reranker, settings, silent), theirs.CrossEncoder(options.reranker, **exact)
    pairs = [(QUERY, text) for text in texts(100, 20)]
    ours, wanted = raced(
        "ranking 20",
        lambda: [score for score, _ in ranker.rank(QUERY, [text for _, text in pairs])],
        lambda: judge.predict(pairs, activation_fn=lambda scores: scores),
    )
    print(f"scores differ by at most {np.abs(ours - wanted).max():.4f}")


if __name__ == "__main__":
    main()
