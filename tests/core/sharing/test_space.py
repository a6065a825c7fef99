"""`mull space`, and what it stages, run with a Space's variables. The hub and ZeroGPU's scheduler are stand-ins."""

import base64
import json
import os
import re
import subprocess
import sys
from importlib import metadata

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.support.commands import ROOT, mull
from tests.support.hub import Handler, http_server
from tests.support.random_models import smolvlm, text_model
from tests.support.space import NEWEST_TORCH, SPACE, added_by_the_builder
from tests.support.toy import Q8_0, TOY


class SpacesHub(Handler):
    """The account may have Spaces only on the hardware in `free`. `space` has the hardware of one that exists."""

    free = (None, "zero-a10g")

    def do_GET(self):
        if not self.space:
            return self.respond(404, headers={"X-Error-Code": "RepoNotFound"})
        old = [{"type": "file", "path": path, "size": 1, "oid": "0"} for path in ("core/gone.py", "notes.txt")]
        space = {"id": "own/demo", "sha": "0" * 40, "stage": "BUILDING", "hardware": self.space}
        return self.send_json(200, old if "/tree/" in self.path else space)

    def do_POST(self):
        lines = [json.loads(line) for line in self.rfile.read(int(self.headers["Content-Length"])).splitlines()]
        self.sent[verb := self.path.removesuffix("/main").rpartition("/")[2]] = lines
        if verb == "create":
            if lines[0].get("hardware") not in self.free:
                return self.send_json(402, {"error": "This requires a PRO subscription"})
            self.space.setdefault("requested", lines[0].get("hardware", "cpu-basic"))
        files = [
            {"path": own["path"], "uploadMode": "regular", "shouldIgnore": False} for own in lines[0].get("files", ())
        ]
        address = f"http://{self.headers['Host']}/spaces/own/demo"
        replies = {"preupload": {"files": files}, "commit": {"commitUrl": f"{address}/commit/0", "commitOid": "0"}}
        body = json.dumps(replies.get(verb, {"url": address, "stage": "BUILDING"})).encode()
        return self.respond(self.status, body)


def test_a_dry_run_lists_the_files_and_sends_nothing(point_hub_at, tmp_path):
    with http_server(type("Hub", (SpacesHub,), {"sent": (sent := {}), "status": 200})) as address:
        point_hub_at(address)
        flags = ["--model", "https://gpus.example/v1", "--remote-key", "sesame", "--public-tokens", 99]
        unset = {name: "" for name in os.environ if name.startswith("MULL_") and name != "MULL_HOME"}
        result = mull("space", "own/demo", *flags, "--dry-run", "--stage", tmp_path / "s", **unset)
    assert {"app.py", "README.md", "core/sharing/space.py", "assets/page/header.js"} < set(
        result.stdout.split()
    ) and not sent
    assert "__pycache__" not in result.stdout and "the secret MULL_REMOTE_KEY" in result.stderr
    settings = json.loads((tmp_path / "s/space.json").read_text())
    assert settings == {"MULL_MODEL": "https://gpus.example/v1", "MULL_PUBLIC_TOKENS": "99"}
    assert (ROOT / "README.md").read_text().startswith((tmp_path / "s/README.md").read_text().partition("\n\n")[0])
    staged, kept = ((folder / "requirements.txt").read_text().splitlines() for folder in (tmp_path / "s", ROOT))
    assert set(map(Requirement, staged)) == set(map(Requirement, kept[1:]))


@pytest.fixture
def spaces_hub(point_hub_at, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    with http_server(hub := type("Hub", (SpacesHub,), {"sent": {}, "space": {}, "status": 200})) as hub.address:
        point_hub_at(hub.address)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.address)
        yield hub


def test_a_free_account_is_told_of_zero_gpu_and_gets_it(spaces_hub):
    spaces_hub.free = ()
    assert "subscribe to PRO" in mull("space", "own/demo", "--hardware", "zero-a10g").stderr
    spaces_hub.free = ("zero-a10g",)
    assert "--hardware zero-a10g" in mull("space", "own/demo").stderr
    assert mull("space", "own/demo", "--hardware", "zero-a10g").exit_code == 0
    assert "commit" in spaces_hub.sent and "hardware" not in spaces_hub.sent


def test_it_is_published_through_the_hub(spaces_hub):
    sent = spaces_hub.sent
    spaces_hub.space["requested"] = "cpu-basic"
    result = mull("space", "own/demo", "--model", "Qwen/Qwen3.5-4B", "--hardware", "zero-a10g")
    assert result.stdout == f"{spaces_hub.address}/spaces/own/demo\n"
    spaces_hub.status = 403
    assert "hf auth login" in mull("space", "own/demo").stderr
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


def test_the_builders_line_leaves_room_for_the_versions_that_are_tested():
    """It needs no network, and so follows only the builder's own packages. `-m space` installs the whole line."""
    pins = re.findall(r"^([\w-]+)==(\S+)", (ROOT / "constraints.txt").read_text(), re.MULTILINE)
    versions = dict(pins) | {"torch": NEWEST_TORCH}
    del versions["mcp"]  # which Mull does not use on a Space
    wanted = [*map(Requirement, (ROOT / "requirements.txt").read_text().splitlines()[1:])]
    for added in map(Requirement, added_by_the_builder(ROOT)):
        wanted.append(added)
        for needed in map(Requirement, metadata.requires(added.name) if added.name in ("gradio", "spaces") else ()):
            if not needed.marker or any(needed.marker.evaluate({"extra": extra}) for extra in added.extras):
                wanted.append(needed)
    pinned = [(needed, versions[name]) for needed in wanted if (name := canonicalize_name(needed.name)) in versions]
    assert [f"{needed} refuses {version}" for needed, version in pinned if version not in needed.specifier] == []


@pytest.mark.skipif(sys.platform != "linux", reason="ZeroGPU's package runs only on Linux")
@pytest.mark.process
def test_on_zero_gpu_every_weight_lies_on_the_gpu(tmp_path):
    smolvlm(tmp_path / "smolvlm")
    text_model(tmp_path / "biased", "qwen2")
    models = ["demo", TOY / "odd", tmp_path / "smolvlm", tmp_path / "biased"]
    (tmp_path / "cgroup").write_text("0::/space\n")
    environment = os.environ | SPACE | {"ZEROGPU_PROC_SELF_CGROUP_PATH": str(tmp_path / "cgroup")}
    with http_server(Handler) as environment["SPACES_ZERO_DEVICE_API_URL"]:
        printed = subprocess.check_output(
            [sys.executable, "-m", "tests.support.zero_gpu", *models], env=environment, cwd=ROOT
        )
    assert [*map(json.loads, printed.splitlines())] == [["cuda", [], "2"]] * len(models)
