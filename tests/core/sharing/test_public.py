"""With --public: what a visitor cannot do, and how much they can."""

import base64
from dataclasses import replace

import httpx2
import pytest

from core.engine.wrappers import AT_ONCE, Capped, Quotas
from core.request.errors import QuotaError
from tests.support.calling import HELLO, encoded, picture_at, post, send
from tests.support.pdfs import write_pdf
from tests.support.scripted import FOREVER
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import MEDIA, asking
from tests.support.visitor import Visitor


@pytest.fixture
def public(loaded):
    with served(manager_of(loaded), public=True, public_tokens=20, public_replies=3) as address:
        yield address


def test_tokens_and_replies_are_capped_for_each_address(public, loaded):
    reply = post(public, messages=picture_at(encoded("red-top.png")), max_tokens=999, picture_tokens=9999)
    assert reply.json()["usage"]["completion_tokens"] <= 20
    assert "a reply takes at most 20 tokens" in reply.text
    assert f"a picture takes at most {loaded.detail.picture_tokens} tokens" in reply.text
    assert "at most 3" in post(public, n=4).text
    long = [{"role": "system", "content": "Be brief. " * 40}, *HELLO]
    usages = [post(public, messages=long).json()["usage"] for _ in range(2)]
    assert [usage["prompt_tokens_details"]["cached_tokens"] for usage in usages] == [0, 0]
    assert (refused := post(public)).status_code == 429 and "to 3 an hour" in refused.text
    elsewhere = {"X-Forwarded-For": "192.0.2.7"}
    assert httpx2.post(f"{public}/v1/chat/completions", json={"messages": HELLO}, headers=elsewhere).is_success


def test_a_visitor_names_nothing_of_the_servers_and_brings_little(public, tmp_path):
    for url in (f"{public}/examples/red-top.png", (MEDIA / "red-top.png").as_uri()):
        assert "does not follow" in post(public, messages=picture_at(url)).text
    many = picture_at("data:;base64," + base64.b64encode((MEDIA / "red-top.png").read_bytes()).decode()) * 21
    for path in ("/v1/chat/completions", "/apply-template"):
        assert "takes 20 pictures" in send(public, path, messages=many).text
    assert send(public, "/v1/embeddings", input="Hello").status_code == 501
    visitor = Visitor(public)
    assert "over 0.5 MB" in visitor.post("gradio_api/queue/join", json={"data": ["a" * 500_000]}).text
    tray = visitor.tray(*[MEDIA / "red-top.png"] * 21)
    assert "20 replies in one run" in visitor.batch(tray=tray).text
    assert "nobody can switch" in visitor.batch(tray=tray, variants=[{"model": "own/other"}]).text
    assert "reads no folder" in visitor.batch(folder=str(MEDIA)).text
    assert visitor.get("page/models/shelf").status_code == 404
    order = {"kind": "inspect", "tray": visitor.tray(write_pdf(tmp_path / "a.pdf", *["Text"] * 51)), "variants": [{}]}
    assert "over 50 pages" in visitor.post("page/bench/preview", json=order).text
    assert (
        "over 100 MB" in visitor.post(f"page/bench/trays/{tray}/files?path=a", content=iter([bytes(10**6)] * 101)).text
    )
    assert "is gone" in Visitor(public).get(f"page/bench/trays/{tray}").text
    assert "cookie" in httpx2.get(f"{public}/page/bench/runs").json()["problem"]


def test_requests_and_uploads_have_a_rate(loaded, monkeypatch):
    monkeypatch.setattr("ui.access.authentication.PUBLIC_REQUESTS", "4 per minute")
    monkeypatch.setattr("ui.access.authentication.PUBLIC_MEGABYTES", "2 per hour")
    monkeypatch.setattr("ui.access.authentication.PUBLIC_EXPORTS", "1 per hour")
    with served(manager_of(loaded), public=True) as address:
        visitor, file = Visitor(address), bytes(900_000)
        responses = [visitor.post("gradio_api/upload", files={"files": ("a", file)}) for _ in range(3)]
        responses += [visitor.post("tokenize", json={"content": "a" * 900_000}) for _ in range(2)]
        assert [visitor.get("export/none.md").status_code for _ in range(2)] == [404, 429]
        cookie = Visitor(address, headers={"X-Forwarded-Proto": "https"}).arrival.headers["Set-Cookie"]
    assert [response.status_code for response in responses] == [200, 200, 429, 429, 429]
    assert "2 MB of uploads per hour" in responses[2].text and "4 requests per minute" in responses[4].text
    assert 0 < int(responses[4].headers["Retry-After"]) <= 60 and cookie.endswith("Secure; SameSite=None; Partitioned")


def test_files_and_runs_expire_and_nothing_is_kept_at_home(loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    with served(manager_of(loaded), public=True, public_minutes=0.06) as address:
        visitor = Visitor(address)
        assert visitor.get(file := f"gradio_api/file={visitor.upload(MEDIA / 'red-top.png')}").is_success
        assert visitor.batch(tray=(tray := visitor.tray(MEDIA / "red-top.png"))).is_success
        eventually(lambda: visitor.get("page/bench/runs").json() == [])
        assert not visitor.get(file).is_success and "have expired" in visitor.get(f"page/bench/trays/{tray}").text
    assert not [path for path in tmp_path.rglob("*") if path.is_file() and path.stat().st_size]


def test_a_visitor_has_few_replies_at_once(scripted_engine, script):
    script.say(FOREVER, pause=0.01)
    capped, request = Capped(scripted_engine, Quotas(4096, 100)), asking("Hello", owner="address/one")
    streams = [capped.stream(request) for _ in range(AT_ONCE)]
    with pytest.raises(QuotaError, match="at once"):
        capped.stream(request)
    assert not capped.stream(replace(request, owner="address/two")).done
    streams[0].cancel()
    streams[0].wait()
    assert not capped.stream(request).done
