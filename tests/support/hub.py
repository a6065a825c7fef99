"""Local stand-ins for the Hugging Face hub and for Ollama's store."""

import hashlib
import json
import shutil
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs

from tests.support.toy import MMPROJ, Q8_0, TOY

COMMIT = "c0ffee" + "0" * 34


@contextmanager
def http_server(handler):
    quiet = type("Quiet", (handler,), {"log_message": lambda *_: None})
    with ThreadingHTTPServer(("127.0.0.1", 0), quiet) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


class Handler(BaseHTTPRequestHandler):
    def respond(self, status, body=b"", headers=None):
        self.send_response(status)
        for name, value in ({"Content-Length": len(body)} | (headers or {})).items():
            self.send_header(name, str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def send_json(self, status, value):
        self.respond(status, json.dumps(value).encode(), {"Content-Type": "application/json"})


@dataclass
class Hub:
    repositories: dict = field(default_factory=dict)  # name to {file name: bytes}
    downloads: list = field(default_factory=list)  # (file name, first byte)
    tasks: dict = field(default_factory=dict)  # by name
    damaged: bool = False
    open: threading.Event = field(default_factory=threading.Event)  # files are held back until it is set

    def add(self, name, files):
        self.repositories[name] = {
            key: value if isinstance(value, bytes) else value.read_bytes() for key, value in files.items()
        }

    def handler(hub):
        class HubHandler(Handler):
            def do_GET(self):
                path = self.path.partition("?")[0].removeprefix("/api/models").strip("/")
                if not path:
                    wanted = parse_qs(self.path.partition("?")[2])["search"][0].lower()
                    found = [name for name in hub.repositories if wanted in name.lower()]
                    rows = [{"id": name, "downloads": 12345, "pipeline_tag": hub.tasks.get(name)} for name in found]
                    return self.respond(503) if hub.damaged else self.send_json(200, rows)
                name, _, file = path.partition(f"/resolve/{COMMIT}/")
                if name not in hub.repositories:
                    return self.respond(404, headers={"X-Error-Code": "RepoNotFound"})
                if not file:
                    siblings = [{"rfilename": key, "size": len(data)} for key, data in hub.repositories[name].items()]
                    return self.respond(200, json.dumps({"id": name, "sha": COMMIT, "siblings": siblings}).encode())
                data = hub.repositories[name][file]
                headers = {"X-Repo-Commit": COMMIT, "ETag": f'"{hashlib.sha256(data).hexdigest()}"'}
                first, _, last = self.headers.get("Range", "bytes=0-")[6:].partition("-")
                start = int(first)
                if last:  # a look at the header
                    return self.respond(206, data[: int(last) + 1])
                if self.command == "GET":
                    hub.downloads.append((file, start))
                    hub.open.wait(60)
                if start:
                    headers["Content-Range"] = f"bytes {start}-{len(data) - 1}/{len(data)}"
                return self.respond(206 if start else 200, data[start:][:: -1 if hub.damaged else 1], headers)

            do_HEAD = do_GET

        return HubHandler


Q4_K_M = TOY / "gguf/toy-Q4_K_M.gguf"


PARTS = [f"BF16/Toy-BF16-0000{number}-of-00002.gguf" for number in (1, 2)]


GGUFS = {
    "README.md": b"",
    "config.json": b"{}",
    "imatrix_unsloth.gguf": b"no model",
    "Toy-Q4_K_M.gguf": Q4_K_M,
    "Toy-UD-Q4_K_M.gguf": b"another",
    "Toy-UD-Q4_K_XL.gguf": TOY / "gguf/toy-mixed.gguf",
    "Toy-Q8_0.gguf": Q8_0,
    **{part: TOY / "gguf" / part[5:].replace("Toy", "toy") for part in PARTS},
    "mmproj-BF16.gguf": b"not preferred",
    "mmproj-F16.gguf": MMPROJ,
    "mmproj-F32.gguf": b"not preferred either",
}


def folder_files(folder):
    return {path.name: path for path in folder.iterdir()}


def pull(store, name, **files):
    """Lays a model out as `ollama pull` does."""
    layers = []
    for role, source in files.items():
        digest = hashlib.sha256(source.read_bytes()).hexdigest()
        (store / "blobs").mkdir(parents=True, exist_ok=True)
        shutil.copy(source, store / "blobs" / f"sha256-{digest}")
        layers.append({"mediaType": f"application/vnd.ollama.image.{role}", "digest": f"sha256:{digest}"})
    (manifest := store / "manifests" / "registry" / name).parent.mkdir(parents=True, exist_ok=True)
    manifest.write_text(json.dumps({"layers": layers}))
