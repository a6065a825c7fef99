"""Time prose, code and a summary on OpenAI-style servers, such as one with a draft model and one without.

python -m benchmarks.drafts URL [URL ...]
"""

import argparse
import json
import statistics
import time

import httpx2

from core.system.paths import ASSETS

TOKENS = 192
MANUAL = (ASSETS.parent / "docs" / "chat.md").read_text("utf-8")[:2500]
PROMPTS = {
    "prose": "Explain to a curious adult, in several paragraphs, why the seasons change over the year.",
    "code": "Write a Python class for a binary search tree, with insert, search and in-order traversal.",
    "summary": f"{MANUAL}\n\nSummarise the text above in your own words, in three paragraphs.",
}


def tokens_a_second(url: str, prompt: str, temperature: float) -> float:
    """The prompt is read anew, and its time is left out."""
    body = {
        "messages": [{"role": "user", "content": prompt}],
        "max_tokens": TOKENS,
        "temperature": temperature,
        "top_k": 40,
        "seed": 1,
        "cache_prompt": False,
        "stream": True,
        "stream_options": {"include_usage": True},
        "chat_template_kwargs": {"enable_thinking": False},
    }
    first = written = 0.0
    with httpx2.stream("POST", f"{url}/v1/chat/completions", json=body, timeout=900) as response:
        for line in response.raise_for_status().iter_lines():
            chunk = json.loads(line.removeprefix("data: ")) if line.startswith("data: {") else {}
            if any(choice["delta"].get("content") for choice in chunk.get("choices", ())):
                first = first or time.perf_counter()
            written = (chunk.get("usage") or {}).get("completion_tokens", written)
    return (written - 1) / (time.perf_counter() - first)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("urls", nargs="+")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--temperature", type=float, default=0)
    options = parser.parse_args()
    for name, prompt in PROMPTS.items():
        rounds = [
            [tokens_a_second(url, prompt, options.temperature) for url in options.urls] for _ in range(options.rounds)
        ]
        print(f"{name:8}", *(f"{statistics.median(speeds):6.1f}" for speeds in zip(*rounds, strict=True)), flush=True)
