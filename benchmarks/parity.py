"""Send the same requests to Mull and to llama-server, and compare: python -m benchmarks.parity MULL_URL LLAMA_URL

Start both on the demo model's files. Texts and counts must be equal, and so must the keys and types of the replies,
apart from the differences that `docs/api.md` lists. The exit status is 1 if anything else differs.
"""

import argparse
import base64
import json
import re
import sys
from collections.abc import Iterator
from typing import Any

import httpx2

from core.system.paths import ASSETS

GREEDY = {"temperature": 0, "presence_penalty": 0, "repeat_penalty": 1}
EQUAL = {
    "content", "reasoning_content", "text", "finish_reason", "role", "name", "arguments", "prompt", "tokens", "piece",
    "token", "bytes", "stop", "stop_type", "stopping_word", "has_new_line", "truncated", "tokens_predicted",
    "tokens_evaluated", "prompt_tokens", "completion_tokens", "total_tokens", "index", "object", "code", "type",
}  # fmt: skip
# The places that may differ, for any request or for one with a given key.
LISTED = {
    "": r"\.(notes|timings\.draft_n\w*|usage\.completion_tokens_details|error\.param|system_fingerprint)$"
    r"|\.(generation_settings|params|chat_template_caps)\.\w+|^\.(model_ftype|endpoint_\w+|ui\w*|cors_proxy_enabled)$",
    "n": r"\.usage\.(completion|total)_tokens$",
    "grammar": r"\.tokens_predicted$",
    "stream": r"\.delta\.role$",
}
WEATHER = {
    "name": "get_weather",
    "description": "Get the forecast.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
        "required": ["city", "days"],
    },
}


def raw(question: str) -> str:
    return f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n<think>\n"


def requests(marker: str) -> Iterator[tuple[str, dict[str, Any] | None]]:
    def chat(content: Any, **settings: Any) -> tuple[str, dict[str, Any]]:
        return "/v1/chat/completions", {"messages": [{"role": "user", "content": content}], **GREEDY, **settings}

    picture = base64.b64encode((ASSETS / "examples" / "red-top.png").read_bytes()).decode()
    seen = [
        {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{picture}"}},
        {"type": "text", "text": "Describe the picture."},
    ]
    tools = [{"type": "function", "function": WEATHER}]
    for stream in (False, True):
        yield chat("Hello", stream=stream)
        yield chat("Say hello in Chinese.", chat_template_kwargs={"enable_thinking": False}, stream=stream)
        yield chat("Count to 40.", max_tokens=30, stream=stream)
        yield chat("Weather in Lima for 3 days?", tools=tools, stream=stream)
        yield "/completion", {"prompt": raw("Show me some code."), "stream": stream, **GREEDY}
        yield "/v1/completions", {"prompt": raw("What is 2 + 3?"), "stream": stream, **GREEDY}
    yield chat(seen)
    yield chat("Hello", stop=["can"], n=2)
    yield chat("Hello", reasoning_format="none")
    yield chat("Hello", temperature="hot")
    yield "/completion", {"prompt": raw("Hello"), "stop": ["can"], "return_tokens": True, **GREEDY}
    yield "/completion", {"prompt": raw("Hello"), "n_predict": 3, "n_probs": 1, "return_tokens": True, **GREEDY}
    yield "/completion", {"prompt": [raw("Hello"), [791, raw("Hello")[12:]]], **GREEDY}
    yield "/completion", {"prompt": raw("Hello") + "\n</think>\n\n", "grammar": 'root ::= "Hello" [.?]', **GREEDY}
    yield "/completion", {"prompt": raw("Hello"), "logit_bias": [["!", False]], "n_predict": 9, **GREEDY}
    yield (
        "/completion",
        {"prompt": {"prompt_string": raw(f"{marker}Where is the shape?"), "multimodal_data": [picture]}, **GREEDY},
    )
    yield "/completion", {"prompt": [5] * 40000}
    yield (
        "/infill",
        {"input_prefix": "def", "input_suffix": "return", "input_extra": [{"text": "a"}], "n_predict": 1, **GREEDY},
    )
    yield "/tokenize", {"content": "Hé <|im_end|>", "with_pieces": True}
    yield "/tokenize", {"content": [5, "<|im_end|>"], "parse_special": False}
    yield "/detokenize", {"tokens": [633, 789]}
    yield "/apply-template", {"messages": [{"role": "user", "content": "Hello"}], "tools": tools}
    yield "/embeddings", {"input": ["Hello", "Count to 40."]}
    yield "/v1/embeddings", {"input": "Hello"}
    yield "/props", None
    yield "/health", None


def joined(before: Any, chunk: Any, key: str = "") -> Any:
    """A stream's chunks as one reply: servers cut their text in different places."""
    if isinstance(before, dict) and isinstance(chunk, dict):
        return before | {name: joined(before.get(name), value, name) for name, value in chunk.items()}
    if key in ("choices", "tool_calls") and before and chunk:
        return [joined(before[0], chunk[0])]
    if key in ("content", "reasoning_content", "text", "arguments", "tokens") and before:
        return before + (chunk or before[:0])
    return before if chunk is None else chunk


def reply(client: httpx2.Client, path: str, body: dict[str, Any] | None) -> Any:
    response = client.get(path) if body is None else client.post(path, json=body)
    if "event-stream" not in response.headers["content-type"]:
        return response.json()
    whole: Any = None
    for line in response.text.split("\n"):
        whole = joined(whole, json.loads(line[6:])) if line.startswith("data: {") else whole
    return whole | {"done": "data: [DONE]" in response.text}


def differences(ours: Any, theirs: Any, place: str = "", exact: bool = False) -> Iterator[tuple[str, Any, Any]]:
    """An empty value, null and a missing key count as the same."""
    if ours in (None, "", []) and theirs in (None, "", []):
        return
    if place.endswith(".reasoning_content") and theirs:
        theirs = theirs.rstrip()
    if place.endswith(".arguments"):
        ours, theirs = (json.dumps(json.loads(text)) for text in (ours, theirs))
    if isinstance(ours, dict) and isinstance(theirs, dict):
        for key in ours | theirs:
            yield from differences(ours.get(key), theirs.get(key), f"{place}.{key}", key in EQUAL or key == "done")
    elif isinstance(ours, list) and isinstance(theirs, list) and len(ours) == len(theirs):
        for index, pair in enumerate(zip(ours, theirs, strict=True)):
            yield from differences(*pair, f"{place}.{index}", exact)
    elif ours != theirs if exact or isinstance(ours, list) else _kind(ours) != _kind(theirs):
        yield place, ours, theirs


def _kind(value: Any) -> type:
    return float if type(value) is int else type(value)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("servers", nargs=2, metavar="URL")
    clients = [httpx2.Client(base_url=url, timeout=120) for url in parser.parse_args().servers]
    each = [list(requests(client.get("/props").json()["media_marker"])) for client in clients]
    differing = 0
    for ours, theirs in zip(*each, strict=True):
        listed = "|".join(places for key, places in LISTED.items() if not key or (ours[1] or {}).get(key))
        every = differences(reply(clients[0], *ours), reply(clients[1], *theirs))
        found = [f"{place}: {a!r:.200} against {b!r:.200}" for place, a, b in every if not re.search(listed, place)]
        differing += bool(found)
        print(
            "differs" if found else "same   ", ours[0], f"{ours[1] or ''!s:.90}", *(f"\n    {line}" for line in found)
        )
    print(f"{differing} of {len(each[0])} requests differ.")
    sys.exit(bool(differing))


if __name__ == "__main__":
    main()
