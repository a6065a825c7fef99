"""A local stand-in for the Hugging Face hub."""

import hashlib
import json
import threading
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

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
                name, _, file = path.partition(f"/resolve/{COMMIT}/")
                if name not in hub.repositories:
                    return self.respond(404, headers={"X-Error-Code": "RepoNotFound"})
                if not file:
                    siblings = [{"rfilename": key} for key in hub.repositories[name]]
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
