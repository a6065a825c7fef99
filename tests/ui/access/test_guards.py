"""Other sites' pages, other hosts' names, private addresses, and code that comes with a model."""

import json
import os
import shutil
import threading
from http.server import ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest
import torch

from core.media.urls import UrlReader, is_public
from core.models.loading import load_model
from core.request.errors import LoadError, MediaError
from core.system.settings import ModelSettings
from tests.support.calling import HELLO
from tests.support.commands import mull
from tests.support.hub import Handler, http_server
from tests.support.servers import manager_of, served
from tests.support.toy import MEDIA, TOY
from tests.support.visitor import Visitor

POSTED = ("/v1/chat/completions", "/gradio_api/queue/join", "/gradio_api/upload", "/page/models/use")


@pytest.mark.parametrize(
    "headers",
    [
        {"Origin": "https://other.example"},
        {"Origin": "null"},
        {"Origin": "http://127.0.0.1:1"},
        {"Sec-Fetch-Site": "same-site"},
        {"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"},
        {"Host": "rebound.example", "Origin": "http://rebound.example", "Sec-Fetch-Site": "same-origin"},
        {"Host": "["},
        {"X-Forwarded-For": "192.0.2.1"},
    ],
)
def test_other_sites_and_names_are_refused(server, headers):
    assert {httpx2.post(server + path, headers=headers, json={}).status_code for path in POSTED} == {403}


def test_a_link_leads_to_the_page_which_cannot_be_framed(server):
    response = httpx2.get(server, headers={"Sec-Fetch-Site": "cross-site", "Sec-Fetch-Mode": "navigate"})
    assert response.status_code == 200 and "frame-ancestors 'self'" in response.headers["Content-Security-Policy"]
    assert httpx2.get(f"{server}/config", headers={"Host": "localhost:1", "Origin": "http://localhost:1"}).is_success


def test_a_named_host_is_answered_and_a_key_opens_the_api_to_other_pages(loaded):
    with served(manager_of(loaded), no_sign_in=True, allow_host=["Box.example"], api_key="a, b") as address:
        assert httpx2.get(address, headers={"Host": "box.example:80"}).is_success
        assert "--allow-host else.example" in httpx2.get(address, headers={"Host": "else.example"}).text
        assert httpx2.get(f"{address}/page/models/shelf").status_code == 404
        for key, status in (("b", 200), ("a, b", 403)):
            headers = {"Origin": "https://other.example", "Authorization": f"Bearer {key}"}
            assert httpx2.post(address + POSTED[0], headers=headers, json={"messages": HELLO}).status_code == status


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--host", "0.0.0.0"], "With --host 0.0.0.0, others can reach Mull: add --sign-in"),
        (["--root-path", "/mull"], "With --root-path, others"),
        (["--public", "--sign-in"], "Give only one"),
        (["--public", "--allow-private-urls"], "follows no URL"),
        (["--sign-in"], "mull users add"),
    ],
)
def test_sharing_takes_an_explicit_flag(flags, message, tmp_path):
    result = mull(*flags, "--model", "demo", MULL_HOME=str(tmp_path))
    assert result.exit_code == 1 and message in result.stderr


@pytest.mark.parametrize("path", ["call/send", "run/predict", "component_server", "proxy=x", "file=app.py", "cancel"])
def test_gradios_other_routes_are_closed(server, path):
    url = f"{server}/gradio_api/{path}"
    assert httpx2.get(url).text == httpx2.post(url, json={}).text == "There is nothing at this address."


def test_odd_requests_to_the_page_get_no_500(server):
    visitor = Visitor(server)
    assert visitor.get("/?page=2&deep_link=x").is_success
    assert (
        visitor.post("gradio_api/queue/join", json={"fn_index": 999, "data": [], "session_hash": "s"}).status_code
        == 400
    )
    deep = visitor.post(f"page/bench/trays/{visitor.tray()}/files", params={"path": "a/" * 2000 + "b"}, content=b"b")
    assert "not a name that Mull can keep" in deep.text
    cut = b'--b\r\nContent-Disposition: form-data; name="files"; filename="a"\r\n\r\ncut short\r\n--b\r\n\0'
    before = set((uploads := Path(os.environ["GRADIO_TEMP_DIR"])).glob("owners/*/*"))
    assert (
        visitor.post(
            "gradio_api/upload", content=cut, headers={"Content-Type": "multipart/form-data; boundary=b"}
        ).status_code
        == 400
    )
    assert set(uploads.glob("owners/*/*")) == before


def test_a_shared_server_does_not_reopen_a_run_of_its_own_folders(loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    (folder := tmp_path / "private").mkdir()
    shutil.copy(MEDIA / "red-top.png", folder)
    with served(manager_of(loaded)) as address:
        run = Visitor(address).batch(folder=str(folder)).json()
    with served(manager_of(loaded), no_sign_in=True) as address:
        for action in ("repeat", "captions"):
            assert "opens only without" in Visitor(address).post(f"page/bench/runs/{run}/{action}").text
    assert [path.name for path in folder.iterdir()] == ["red-top.png"]


def test_which_addresses_are_private():
    private = "127.0.0.1 10.1.2.3 192.168.0.1 169.254.1.1 100.64.0.1 0.0.0.0 224.0.0.1 ::1 fd00::1 fe80::1"
    carried = "::ffff:10.1.2.3 64:ff9b::a01:203 2002:a01:203::"
    assert not any(map(is_public, f"{private} {carried}".split()))
    assert all(map(is_public, ["1.2.3.4", "2a00::1", "64:ff9b::102:304"]))


def test_a_redirect_cannot_lead_to_a_private_address(monkeypatch):
    """Both servers are the test's own. The one at 127.0.0.1 plays a public one."""
    reached = []

    class Private(Handler):
        def do_GET(self):
            reached.append(self.path)
            self.respond(200, b"secret")

    class Public(Handler):
        def do_GET(self):
            self.respond(302, headers={"Location": f"http://127.0.0.2:{private.server_port}/"})

    monkeypatch.setattr("core.media.urls.is_public", "127.0.0.1".__eq__)
    with ThreadingHTTPServer(("127.0.0.2", 0), Private) as private, http_server(Public) as public:
        threading.Thread(target=private.serve_forever, args=(0.01,), daemon=True).start()
        with pytest.raises(MediaError, match="private network"):
            UrlReader().read(public, "it")
        assert not reached and UrlReader(allow_private=True).read(public, "it").source == b"secret"
        private.shutdown()


def test_a_requests_downloads_share_their_size_and_time(monkeypatch):
    released = threading.Event()

    class Web(Handler):
        def do_GET(self):
            self.respond(200, b"123456", {"Content-Length": 7 if self.path == "/slow" else 6})
            released.wait(30 * (self.path == "/slow"))

    monkeypatch.setattr("core.media.urls.MAX_DOWNLOAD_BYTES", 10)
    with http_server(Web) as web:
        (urls := UrlReader(allow_private=True)).read(web, "first")
        with pytest.raises(MediaError, match="second takes a request past"):
            urls.read(web, "second")
        monkeypatch.setattr("core.media.urls.MAX_DOWNLOAD_SECONDS", 0.3)
        with pytest.raises(MediaError, match="was not fetched within"):
            UrlReader(allow_private=True).read(f"{web}/slow", "it")
        released.set()


def test_a_link_does_not_lead_out_of_the_media_folder(tmp_path):
    (tmp_path / "link.json").symlink_to(TOY / "answers.json")
    with pytest.raises(MediaError, match="outside"):
        UrlReader(tmp_path).read("file://link.json", "it")


class Marking:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return self.path.touch, ()


@pytest.mark.parametrize("kind", ["qwen3_5", "llama", "own"])
def test_a_models_pickles_and_code_are_not_run(kind, tmp_path):
    folder, mark = tmp_path / "model", tmp_path / "ran"
    shutil.copytree(TOY / "model", folder, ignore=None if kind == "own" else shutil.ignore_patterns("*.safetensors*"))
    torch.save(Marking(mark), folder / "pytorch_model.bin")
    (folder / "own.py").write_text(f"open({str(mark)!r}, 'w')")
    code = {"auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (folder / "config.json").write_text(json.dumps({"model_type": kind} | code))
    with pytest.raises(LoadError):
        load_model(str(folder), ModelSettings())
    assert not mark.exists()
