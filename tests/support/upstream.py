"""A stand-in for vLLM, SGLang, Ollama and their like, and the real llama-server."""

import json
import shutil
import subprocess
import threading
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field

import pytest

from benchmarks.process import free_port, healthy
from core.engine.manager import ModelManager
from core.system.settings import ModelSettings
from tests.support.hub import Handler, http_server
from tests.support.servers import eventually
from tests.support.toy import MMPROJ, Q8_0, TOY

CUT, HANG = "cut", "hang"
"""Among the deltas: close the connection, or keep silent until the client does."""


@dataclass
class Upstream:
    owned_by: str = "vllm"
    first: dict = field(default_factory=lambda: {"reasoning": "Hm"})  # how a reply with thinking begins
    replies: list = field(default_factory=list)  # each is its deltas, or a status and a body
    bodies: list = field(default_factory=list)
    keys: set = field(default_factory=set)
    models: list = field(default_factory=lambda: ["Qwen/Big", "small"])
    routes: dict = field(default_factory=dict)  # beside /v1, with what each answers
    switch: str | None = "chat_template_kwargs"  # the field that turns thinking off
    takes_any_name: bool = False  # and answers with its first model, as llama-server does
    prompt_tokens: int = 21
    fails_on: str | None = None  # a text in a request
    left: threading.Event = field(default_factory=threading.Event)

    def thinks(own, body):
        if own.switch == "reasoning_effort":
            return body.get("reasoning_effort") != "none"
        return body.get(own.switch, {}).get("enable_thinking", True)

    def handler(own):
        class UpstreamHandler(Handler):
            def do_GET(self):
                own.keys.add(self.headers["Authorization"])
                context = {} if own.routes else {"max_model_len": 9000}
                models = [{"id": name, "owned_by": own.owned_by, **context} for name in own.models]
                found = (own.routes | {"/v1/models": {"data": models}}).get(self.path)
                self.send_json(200 if found else 404, found or {})

            def do_POST(self):
                body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
                if self.path in own.routes:
                    return self.send_json(200, own.routes[self.path])
                if body["model"] not in own.models and not own.takes_any_name:
                    return self.send_json(404, {"error": {"message": f"The model `{body['model']}` does not exist."}})
                if not body.get("stream"):
                    thinking = own.thinks(body)
                    choices = [{"message": own.first if thinking else {"content": "Hi"}}]
                    return self.send_json(200, {"choices": choices, "usage": {"prompt_tokens": 11 if thinking else 13}})
                own.bodies.append(body)
                if own.fails_on and own.fails_on in json.dumps(body):
                    return self.send_json(500, {"error": {"message": "Out of cheese"}})
                reply = own.replies.pop(0) if own.replies else [{"content": "Hi"}]
                return self.send_json(*reply) if isinstance(reply, tuple) else self.stream(reply)

            def stream(self, deltas):
                self.send_response(200)
                self.send_header("Content-Type", "text/event-stream")
                self.end_headers()
                for delta in deltas:
                    if delta == HANG:
                        with suppress(OSError):
                            self.rfile.read(1)
                        own.left.set()
                    if delta in (CUT, HANG):
                        return
                    named = {"model": own.models[0]} if own.takes_any_name else {}
                    self.event(delta if "error" in delta else {"choices": [{"delta": delta}], **named})
                self.event({"choices": [{"delta": {}, "finish_reason": "stop"}]})
                self.event(
                    {"choices": [], "usage": {"prompt_tokens": own.prompt_tokens, "completion_tokens": len(deltas)}}
                )

            def event(self, value):
                with suppress(OSError):
                    self.wfile.write(f"data: {json.dumps(value)}\n\n".encode())

        return UpstreamHandler


def ollama(**more):
    routes = {
        "/api/ps": {"models": [{"name": "qwen3.5:4b", "context_length": 4096}]},
        "/api/show": {"capabilities": ["completion", "thinking"]},
    }
    models = ["nomic-embed-text:latest", "qwen3.5:4b"]
    return Upstream("library", models=models, routes=routes, switch="reasoning_effort", **more)


def lm_studio(**more):
    routes = {"/api/v0/models": {"data": [{"id": "qwen/qwen3.5-9b", "type": "vlm", "loaded_context_length": 8192}]}}
    models, first = ["qwen/qwen3.5-9b"], {"reasoning_content": "Hm"}
    return Upstream("organization_owner", first, models=models, routes=routes, switch="reasoning_effort", **more)


def manager_at(address, **settings):
    (manager := ModelManager(ModelSettings(model=address, **settings))).load()
    return manager


@contextmanager
def behind(upstream, **settings):
    with http_server(upstream.handler()) as address, closing(manager_at(f"{address}/v1", **settings)) as manager:
        yield manager


@contextmanager
def llama_server(*flags, model=Q8_0, mmproj=MMPROJ):
    program = shutil.which("llama-server") or pytest.skip("needs llama-server on the PATH")
    command = [program, "-m", model, "--port", port := free_port(), "-c", 4096, "-t", 1, *flags]
    command += ["--mmproj", mmproj] if mmproj else []
    template = (TOY / "model" / "chat_template.jinja").read_text()
    command += ["--jinja", "--chat-template", template.replace("is not sameas", "!=")]  # which it cannot parse
    with subprocess.Popen(list(map(str, command))) as process:
        try:
            eventually(lambda: process.poll() is not None or healthy(f"http://127.0.0.1:{port}"), 60)
            assert process.returncode is None
            yield f"http://127.0.0.1:{port}/v1", process
        finally:
            process.kill()
