"""Projects through the API, the commands, `import mull`, and the page's routes on a team's server."""

import json
from dataclasses import replace

import pytest

import mull as library
from core.sharing.accounts import set_password
from tests.support.calling import CLIENT, answer, events, send
from tests.support.commands import mull
from tests.support.projects import RENT, is_on_disk, write_folder
from tests.support.servers import eventually, manager_of, served
from tests.support.visitor import PASSWORD, Visitor

pytestmark = pytest.mark.usefixtures("mull_home", "quick_encoders")
ANSWER = "a</think>It is 1,150 or 900 [lease.pdf, page 2]."


@pytest.fixture
def manager(loaded, script):
    return manager_of(replace(loaded, model=script, identity="scripted", name="scripted"))


def test_the_commands_by_themselves(tmp_path, monkeypatch, mull_home):
    monkeypatch.setenv("MULL_MODEL", "demo")
    monkeypatch.chdir(write_folder(tmp_path / "folder"))
    (tmp_path / "extra.txt").write_text("A zeppelin.")
    (tmp_path / "folder/bad.pdf").write_bytes(b"%PDF-")
    assert "no project named Home" in mull("projects", "add", "Home").stderr
    assert "no folder" in mull("projects", "add", "Home", "gone").stderr and not mull("projects").stdout
    added = mull("projects", "add", "Home", ".", "../extra.txt", "--instructions", "Be brief.")
    assert added.stdout == "Home has 4 files, and 1 cannot be read\n" and "bad.pdf: " in added.stderr
    hit, *_ = json.loads(mull("projects", "search", "home", "rent", "--json").stdout)
    assert (hit.keys(), hit["page"]) == ({"path", "text", "page"}, 2) and library.search("Home", "rent", 1) == [hit]
    assert "lease.pdf, page 2\n" in mull("projects", "search", "Home", "rent").stdout
    assert library.ask("Hello", project="Home", model="demo", max_tokens=1).usage.prompt_tokens > 150
    library.unload()
    assert mull("projects", "remove", "Home", "extra.txt").exit_code == 0 and not is_on_disk(mull_home, "zeppelin")
    assert mull("projects").stdout == f"Home  3 files  {tmp_path / 'folder'}\n"
    assert mull("projects", "delete", "Home", input="n\n").exit_code == 1
    assert mull("projects", "delete", "Home", "--yes").exit_code == 0 and not is_on_disk(mull_home, "rent")


def test_the_api_and_the_commands_through_a_running_mull(manager, script, tmp_path):
    folder = write_folder(tmp_path / "folder", large=True)
    with served(manager) as address:
        assert mull("projects", "add", "Home", folder).stdout == "Home has 3 files\n"
        assert [own["name"] for own in CLIENT.get(f"{address}/v1/projects").json()["data"]] == ["Home"]
        (hit,) = answer(address, "/v1/projects/search", project="Home", query="rent", limit=1)["data"]
        assert hit["page"] == 2 and RENT in hit["text"]
        script.say(ANSWER)
        body = {"project": "Home", "messages": [{"role": "user", "content": "The rent?"}]}
        checks = answer(address, "/v1/chat/completions", **body)["choices"][0]["checks"]
        assert [(own["text"], own["found"]) for own in checks[:2]] == [("1,150", True), ("900", False)]
        assert events(address, "/v1/chat/completions", **body, stream=True)[-2]["choices"][0]["checks"] == checks
        assert "no project named" in send(address, "/v1/chat/completions", **body | {"project": "x"}).text
        mull("projects", "add", "Small", folder / "papers")
        told = mull("ask", "The rent?", "--project", "Small").stderr
        assert "Found in lease.pdf, page 2: 1,150  … Payment The rent is 1,150 euros a month. It …\n" in told
        assert "Not found in the sources: 900" in told


def test_on_a_teams_server_a_project_is_its_users_alone(manager, tmp_path, mull_home):
    for name in ("one", "two"):
        set_password(name, PASSWORD)
    lease = (write_folder(tmp_path / "folder") / "papers/lease.pdf").read_bytes()
    with served(manager, sign_in=True, api_key="key") as address:
        one, two = Visitor(address, "one"), Visitor(address, "two")
        assert "shared server" in one.post("/page/projects/", json={"name": "a", "folder": str(tmp_path)}).text
        own = "/page/projects/" + one.post("/page/projects/", json={"name": "Mine"}).json()
        for path, status in (("in/lease.pdf", 200), ("../lease.pdf", 400), (".hidden", 400), ("a/" * 40 + "b", 400)):
            assert one.post(f"{own}/files", params={"path": path}, content=lease).status_code == status
        (hit, *_) = eventually(lambda: one.post(f"{own}/search", json={"text": "rent"}).json()["hits"])
        assert one.get(f"/{hit['thumbnail']}").headers["content-type"] == "image/jpeg"
        assert two.get(f"/{hit['thumbnail']}").status_code == 404 and not two.get("/page/projects/").json()["projects"]
        assert "picture" not in two.post("/page/sources/open", json={"source": hit["source"]}).json()
        for action in ("/search", "/remove", "/delete", "", "/files?path=a"):
            assert "no project named" in two.post(own + action, json={"text": "in/lease.pdf"}).text
        assert not CLIENT.get(f"{address}/v1/projects", headers={"x-api-key": "key"}).json()["data"]
    assert mull("users", "remove", "one", "--erase").exit_code == 0 and not is_on_disk(mull_home, "rent")


def test_a_public_server_has_none(manager):
    with served(manager, public=True) as address:
        assert Visitor(address).post("/page/projects/", json={"name": "a"}).status_code in (404, 405)
