"""Many clients send mixed requests whose answers the demo model knows: python -m benchmarks.soak"""

import argparse
import base64
import csv
import json
import random
import socket
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import httpx2

from benchmarks.process import running
from core.system.paths import ASSETS

PATH, SUITE = "/v1/chat/completions", ASSETS / "suite"
NAMES, CITIES = ("Ada", "Ben", "Cleo", "Dev", "Eva", "Finn"), ("Paris", "Tokyo", "Lima", "Oslo")
PICTURES = ("red-top.png", "black-bottom.webp", "yellow-right-transparent.png", "green-top-exif.jpg")
CLIPS = {"left": SUITE / "red-left.mp4", "up": ASSETS / "examples" / "blue-up.mp4"}
PARAMETERS = {"city": {"type": "string"}, "days": {"type": "integer"}}
WEATHER = {
    "name": "get_weather",
    "description": "Get the forecast.",
    "parameters": {"type": "object", "properties": PARAMETERS, "required": list(PARAMETERS)},
}


def _user(text: str, file: bytes = b"") -> dict[str, Any]:
    media = [{"type": "image_url", "image_url": f"data:;base64,{base64.b64encode(file).decode()}"}] * bool(file)
    return {"role": "user", "content": [*media, {"type": "text", "text": text}]}


class Client:
    """Each method sends one request, and gives what came back beside what should have."""

    def __init__(self, address: str, http: httpx2.Client, seed: int) -> None:
        self.url, self.http, self.random = httpx2.URL(address + PATH), http, random.Random(seed)

    def _said(self, *messages: dict[str, Any], **more: Any) -> str:
        body = {"messages": messages, "temperature": 0, "presence_penalty": 0, **more}
        body |= {"stream": self.random.random() < 0.5, "enable_thinking": self.random.random() < 0.7}
        response = self.http.post(self.url, json=body)
        if response.status_code != 200:
            return f"HTTP {response.status_code}: {response.text}"
        lines = [line[6:] for line in response.text.splitlines() if line.startswith("data: {")] or [response.text]
        parts = [choice.get("delta", choice.get("message")) for line in lines for choice in json.loads(line)["choices"]]
        calls = (call["function"]["arguments"] for part in parts for call in part.get("tool_calls", ()))
        return "".join([*(part.get("content") or "" for part in parts), *calls])

    def sum(self) -> tuple[object, object]:
        a, b = self.random.randint(1, 5), self.random.randint(1, 5)
        return self._said(_user(f"What is {a} + {b}?")), f"It is {a + b}."

    def name(self) -> tuple[object, object]:
        name = self.random.choice(NAMES)
        history = _user(f"My name is {name}."), {"role": "assistant", "content": f"Nice to meet you, {name}."}
        return self._said(*history, _user("What is my name?")), f"Your name is {name}."

    def picture(self) -> tuple[object, object]:
        """Bytes after its end make each file new to the caches."""
        file = (SUITE / (name := self.random.choice(PICTURES))).read_bytes() + self.random.randbytes(8)
        colour, place = name.partition(".")[0].split("-")[:2]
        return self._said(_user("Describe the picture.", file)), f"A {colour} shape at the {place}."

    def clip(self) -> tuple[object, object]:
        way, path = self.random.choice(list(CLIPS.items()))
        file = path.read_bytes() + b"\0\0\0\x10free" + self.random.randbytes(8)
        return self._said(_user("Which way does it move?", file)), f"It moves {way}."

    def tool(self) -> tuple[object, object]:
        city, days = self.random.choice(CITIES), self.random.randint(1, 5)
        said = self._said(
            _user(f"Weather in {city} for {days} days?"), tools=[{"type": "function", "function": WEATHER}]
        )
        return said, json.dumps({"city": city, "days": days})

    def bad(self) -> tuple[object, object]:
        hello, cut = [_user("Hello")], (SUITE / PICTURES[0]).read_bytes()[: self.random.randint(1, 200)]
        bodies = [
            {"messages": [_user("?", cut)]}, {"messages": [_user("?", self.random.randbytes(500))]}, {"messages": []},
            {"messages": hello, "temperature": -1}, {"messages": hello, "grammar": "root ::= ("}, [hello],
            {"messages": hello, "n": 10**6}, {"messages": [_user("word " * 40_000)]},
        ]  # fmt: skip
        text = self.random.choice([*map(json.dumps, bodies), json.dumps(bodies[0])[:-9]])
        return self.http.post(self.url, content=text, headers={"Content-Type": "application/json"}).status_code, 400

    def leave(self) -> tuple[object, object]:
        """In mid-request, or at some point of a reply that would not end. That it was cancelled is checked last."""
        body = json.dumps(
            {"messages": [_user("Count to 40.")], "ignore_eos": True, "stream": self.random.random() < 0.5}
        )
        head = (
            f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(body)}"
        )
        with socket.create_connection((self.url.host, self.url.port)) as connection:
            connection.sendall(f"{head}\r\n\r\n{body[: self.random.choice([10, None, None])]}".encode())
            time.sleep(self.random.random() / 4)
        return None, None


KINDS = (Client.sum, Client.name, Client.picture, Client.clip, Client.tool, Client.bad, Client.leave)


def metrics(address: str) -> dict[str, float]:
    lines = httpx2.get(f"{address}/metrics").text.splitlines()
    return {name: float(value) for name, value in csv.reader((line for line in lines if line[0] != "#"), delimiter=" ")}


def soak(
    address: str, requests: int, clients: int, each: Callable[[int], object] = int
) -> tuple[Counter[str], list[str]]:
    """How many of each kind were sent, and what went wrong."""
    kinds, faults = Counter[str](), list[str]()

    def one(number: int) -> None:
        client = Client(address, http, number)
        got, wanted = (kind := client.random.choice(KINDS))(client)
        kinds[kind.__name__] += 1
        faults.extend([f"{number}, {kind.__name__}: {got!r} in place of {wanted!r}"] * (got != wanted))
        each(number + 1)

    with httpx2.Client(timeout=120) as http, ThreadPoolExecutor(clients) as pool:
        list(pool.map(one, range(requests)))
    deadline = time.monotonic() + 10
    while (numbers := metrics(address))["mull_replies_open"] and time.monotonic() < deadline:
        time.sleep(0.1)
    bad = ("mull_replies_open", 'mull_http_responses_total{status="500"}', 'mull_replies_total{reason="error"}')
    return kinds, faults + [f"{name} is {numbers[name]}" for name in bad if numbers.get(name)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--requests", type=int, default=5000)
    parser.add_argument("--clients", type=int, default=16)
    arguments = parser.parse_args()
    with running() as mull:
        start = time.monotonic()

        def report(done: int) -> None:
            if done % max(arguments.requests // 10, 1) == 0:
                print(f"{done:6} requests  {time.monotonic() - start:4.0f} s  {mull.megabytes:5.0f} MB", flush=True)

        kinds, faults = soak(mull.address, arguments.requests, arguments.clients, report)
        faults += ["The log has a traceback"] * ("Traceback" in mull.log.read_text())
    print(dict(kinds), *faults, f"{len(faults)} faults", sep="\n")
    raise SystemExit(bool(faults))


if __name__ == "__main__":
    main()
