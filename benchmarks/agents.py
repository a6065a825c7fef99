"""How much of a long prompt is read again, turn by turn.

python -m benchmarks.agents URL [URL ...]    a coding agent's turns, through /v1/messages
python -m benchmarks.agents --steps MODEL    the steps of Mull's own tool loop
"""

import argparse
import time
from collections.abc import Collection, Iterator
from contextlib import closing
from typing import Any

import httpx2

import core
from benchmarks.servers import text
from core.conversation.exchange import Exchange, TurnOptions
from core.conversation.pending import PendingTurn
from core.engine.base import Stream
from core.speech.listener import Listener, Transcripts
from core.system.settings import ModelSettings, ToolSettings
from core.tools.base import Outcome, Tool
from core.tools.servers import Servers

SYSTEM_WORDS = 10_000  # each is one token
WORDS_AFTER_THE_DATE = 700
RESULT_WORDS = 200
Json = dict[str, Any]


def agent_turns() -> Iterator[tuple[str, Json]]:
    schema = {"type": "object", "properties": {"path": {"type": "string"}}}
    tools = [{"name": f"tool_{number}", "description": text(30), "input_schema": schema} for number in range(20)]
    rules = text(SYSTEM_WORDS - WORDS_AFTER_THE_DATE)
    notes = text(WORDS_AFTER_THE_DATE)

    def body(minute: int, messages: list[Json]) -> Json:
        system = f"{rules}\nThe time is 12:{minute}.\n{notes}"
        return {"model": "any", "max_tokens": 1, "system": system, "tools": tools, "messages": messages}

    question: list[Json] = [{"role": "user", "content": text()}]
    call = {"type": "tool_use", "id": "a", "name": "tool_1", "input": {"path": "a"}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": text(RESULT_WORDS)}
    continued: list[Json] = [*question, {"role": "assistant", "content": [call]}, {"role": "user", "content": [result]}]
    yield "first turn", body(10, question)
    yield "a call's result", body(10, continued)
    yield "a line has changed", body(11, continued)
    yield "it changes again", body(12, continued)


def race(urls: list[str]) -> None:
    for name, body in agent_turns():
        cells = []
        for url in urls:
            start = time.perf_counter()
            usage = httpx2.post(f"{url}/v1/messages", json=body, timeout=1800).raise_for_status().json()["usage"]
            cells.append(f"{usage['input_tokens']:7,} tokens read in {time.perf_counter() - start:6.1f} s")
        print(f"{name:20}", *cells, flush=True)


class _Pages(Servers):
    """Stands for a server with one tool, so that only the model is timed."""

    def tools(self, off: Collection[str], taken: Collection[str] = ()) -> list[Tool]:
        schema = {"type": "object", "properties": {}}
        return [Tool("next_page", "Reads on.", schema, lambda *_: Outcome(text(RESULT_WORDS)))]


def steps(model: str) -> None:
    """The model is made to call at every step, so random weights will do."""
    always_calls = core.Request(structure=core.Structure(tool_choice="next_page"))
    options = TurnOptions(text(2000), think=False, settings=always_calls)
    servers = _Pages(ToolSettings(tool_steps=4))
    pending = PendingTurn(options, [], Exchange("Read it all."), Transcripts(Listener(ModelSettings())), servers)
    with closing(core.load(model)) as engine:
        streams = [step for step in pending.start(engine).begin() if isinstance(step, Stream)]
        for number, stream in enumerate(streams[:5], 1):
            finished = stream.result().finished
            prompt = finished.usage.prompt_tokens
            read = prompt - finished.usage.cached_tokens
            print(f"step {number}: {read:,} of {prompt:,} tokens read in {finished.timings.first_token:.2f} s")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("urls", nargs="*")
    parser.add_argument("--steps", metavar="MODEL")
    options = parser.parse_args()
    if options.steps:
        steps(options.steps)
    else:
        race(options.urls)


if __name__ == "__main__":
    main()
