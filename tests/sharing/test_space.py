"""`mull space`, and what it stages, run with a Space's variables. The hub and ZeroGPU's scheduler are stand-ins."""

import base64
import json

import pytest
from packaging.requirements import Requirement

from tests.hub import Handler, http_server
from tests.test_cli import ROOT, mull
from tests.toy import Q8_0


class SpacesHub(Handler):
    def do_GET(self):
        old = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in ("core/gone.py", "notes.txt")]
        self.respond(200, json.dumps(old if "/tree/" in self.path else {"id": "own/demo", "sha": "0" * 40}).encode())

    def do_POST(self):
        lines = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        self.sent[verb := self.path.removesuffix("/main").rpartition("/")[2]] = lines
        files = [
            {"path": own["path"], "uploadMode": "regular", "shouldIgnore": False} for own in lines[0].get("files", ())
        ]
        address = f"http://{self.headers['Host']}/spaces/own/demo"
        replies = {"preupload": {"files": files}, "commit": {"commitUrl": f"{address}/commit/0", "commitOid": "0"}}
        body = json.dumps(replies.get(verb, {"url": address, "stage": "BUILDING"})).encode()
        self.respond(self.status, body)


def test_a_dry_run_lists_the_files_and_sends_nothing(point_hub_at, tmp_path):
    with http_server(type("Hub", (SpacesHub,), {"sent": (sent := {}), "status": 200})) as address:
        point_hub_at(address)
        flags = ["--model", "https://gpus.example/v1", "--remote-key", "sesame", "--public-tokens", 99]
        result = mull("space", "own/demo", *flags, "--dry-run", "--stage", tmp_path / "s", MULL_DEVICE="")
    assert {"app.py", "README.md", "core/space.py", "assets/page/header.js"} < set(result.stdout.split()) and not sent
    assert "__pycache__" not in result.stdout and "the secret MULL_REMOTE_KEY" in result.stderr
    settings = json.loads((tmp_path / "s/space.json").read_text())
    assert settings == {"MULL_MODEL": "https://gpus.example/v1", "MULL_PUBLIC_TOKENS": "99"}
    assert (ROOT / "README.md").read_text().startswith((tmp_path / "s/README.md").read_text().partition("\n\n")[0])
    staged, kept = ((folder / "requirements.txt").read_text().splitlines() for folder in (tmp_path / "s", ROOT))
    assert set(map(Requirement, staged)) == set(map(Requirement, kept[1:]))


def test_it_is_published_through_the_hub(point_hub_at, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    with http_server(hub := type("Hub", (SpacesHub,), {"sent": (sent := {}), "status": 200})) as address:
        point_hub_at(address)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", address)
        result = mull("space", "own/demo", "--model", "Qwen/Qwen3.5-4B", "--hardware", "zero-a10g", HF_TOKEN="hf_test")
        assert result.stdout == f"{address}/spaces/own/demo\n"
        hub.status = 403
        assert "hf auth login" in mull("space", "own/demo", HF_TOKEN="hf_test").stderr
    assert (sent["create"][0]["sdk"], sent["hardware"][0]["flavor"]) == ("gradio", "zero-a10g")
    files = {line["value"]["path"]: line["value"].get("content") for line in sent["commit"][1:]}
    assert json.loads(base64.b64decode(files["space.json"]))["MULL_MODEL"] == "Qwen/Qwen3.5-4B"
    assert [path for path, content in files.items() if content is None] == ["core/gone.py"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["demo"], "OWNER/NAME"),
        (["a/b", "--model", Q8_0], "--model names a file of this machine"),
        (["a/b", "--model", "http://127.0.0.1:8000/v1"], "a private address"),
        (["a/b", "--hardware", "fast"], "use one of cpu-basic"),
        (["a/b", "--stage", ROOT], "is not empty"),
    ],
)
def test_a_mistake_is_named(arguments, message):
    assert message in mull("space", *arguments, "--dry-run").stderr
