"""With --sign-in: accounts, and that nothing of one user's reaches another."""

import json
import shutil
import stat

import httpx2
import pytest
from typer.testing import CliRunner

from core.sharing.accounts import Scrypt, read_accounts, remove_user, set_password, verified
from core.system.paths import home
from tests.support.calling import HELLO, client_of, post
from tests.support.commands import mull
from tests.support.servers import manager_of, served
from tests.support.toy import MEDIA, RELEASED_HOME
from tests.support.visitor import PASSWORD, Visitor
from ui.cli.commands import commands


@pytest.fixture(scope="module")
def team(loaded, tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("MULL_HOME", str(tmp_path_factory.mktemp("team")))
        for name in ("ada", "ben"):
            set_password(name, PASSWORD)
        with served(manager_of(loaded), sign_in=True, api_key="one,two") as address:
            yield address


def test_users_are_added_changed_and_removed(team):
    def add(name, typed):
        return CliRunner().invoke(commands, ["users", "add", name], input=typed).stderr

    assert "at least 8" in add("Zoë", "short\n") and "no spaces" in add("a b", "long enough\n")
    assert "can now sign in" in add("Zoë", "long enough\r\n") and mull("users").stdout == "ada\nben\nzoë\n"
    assert verified(" ZOE\u0308", "long enough") == "zoë" and not verified("zoë", "long enough ")
    assert b"long enough" not in (file := home() / "users.json").read_bytes()
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    assert mull("users", "remove", "zoë").exit_code == 0 and "no user" in mull("users", "remove", "zoë").stderr


def test_a_stranger_gets_only_the_form(team):
    stranger = Visitor(team)
    assert stranger.arrival.status_code == 401 and 'type="password"' in stranger.arrival.text
    paths = ["config", "page/bench/runs", "gradio_api/queue/data", "gradio_api/info", "export/a.md", "metrics", "props"]
    assert {stranger.get(path).status_code for path in paths} == {401}
    assert stranger.post("gradio_api/upload").status_code == 401 and stranger.get("health").is_success
    assert "<b>" not in Visitor(team, '"><b>').arrival.text


def test_a_sign_in_ends_with_its_password_or_its_user(team):
    for change in (lambda: set_password("cleo", "another one"), lambda: remove_user("cleo")):
        set_password("cleo", PASSWORD)
        assert (cleo := Visitor(team, "Cleo")).get("page/who").json()["name"] == "cleo"
        change()
        assert "signed out" in cleo.get("page/who").json()["problem"]


def test_signing_out_ends_the_session_on_the_server(team):
    set_password("eve", PASSWORD)
    first, second, third = (Visitor(team, "eve") for _ in range(3))
    copied = dict(first.cookies)
    first.post("page/sign-out")
    assert httpx2.get(f"{team}/page/who", cookies=copied).status_code == 401 and second.get("page/who").is_success
    second.post("page/sign-out?everywhere")
    assert third.get("page/who").status_code == 401


def test_a_page_of_one_account_is_refused_under_another(team):
    hers = Visitor(team, "ada").get("page/who").headers["Mull-Account"]
    ben = Visitor(team, "ben")
    ben.headers["Mull-Account"] = hers
    for path in ("gradio_api/queue/join", "gradio_api/upload", "page/drafts/a", "page/bench/trays", "page/sign-out"):
        assert ben.post(path, json={}).status_code == 409


def test_an_account_is_not_its_name_and_released_accounts_keep_their_chats(loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(shutil.copytree(RELEASED_HOME, tmp_path / "home")))
    with served(manager_of(loaded), sign_in=True) as address:

        def has_chat(name):
            return Visitor(address, name).get(f"export/{name * 2}.md").is_success

        assert has_chat("ada") and "Be brief." in json.dumps(Visitor(address, "ada").event("restore", None))
        set_password("ben", PASSWORD, restore=True)  # the release had removed him
        set_password("ada", PASSWORD)
        assert has_chat("ada") and has_chat("ben")
        remove_user("ada")
        set_password("ada", PASSWORD, restore=True)
        assert has_chat("ada")
        remove_user("ada")
        set_password("ada", PASSWORD)
        assert not has_chat("ada")


def test_drafts_belong_to_their_user(team):
    ada, ben = Visitor(team, "ada"), Visitor(team, "ben")
    draft = {"text": "Hers", "files": [{"path": ada.upload(MEDIA / "red-top.png")}]}
    assert ada.post("page/drafts/a", json=draft).is_success
    assert ben.post("page/drafts/a/restore").json() == {"text": "", "files": []}
    ben.post("page/drafts/a", json=draft)
    assert ben.post("page/drafts/a/restore").json()["files"] == []
    (file,) = ada.post("page/drafts/a/restore").json()["files"]
    assert ada.get(f"gradio_api/file={file['path']}").content == (MEDIA / "red-top.png").read_bytes()


def test_guessing_is_cut_short(team):
    set_password("dev", PASSWORD)
    assert {httpx2.post(team, data={"name": "dev", "password": "guess"}).status_code for _ in range(10)} == {401}
    assert "try again in 10 min" in Visitor(team, "DEV").arrival.text
    assert Visitor(team, "ada").arrival.status_code == 303


def test_uploads_and_sessions_belong_to_their_user(team):
    ada, ben = Visitor(team, "ada"), Visitor(team, "ben")
    hers, his = (user.upload(MEDIA / "red-top.png") for user in (ada, ben))
    assert ada.get(f"gradio_api/file={hers}").content == (MEDIA / "red-top.png").read_bytes()
    around = f"{his}/../../../{'/'.join(hers.split('/')[-3:])}"
    for path in (hers, around, f"{team}/health", str(home() / "users.json")):
        assert ben.get(f"gradio_api/file={path.replace('..', '%2e%2e')}").status_code == 404
        file = {"path": path, "meta": {"_type": "gradio.FileData"}}
        assert ben.event("import_chat", None, file).status_code == 403

    def searched(user, name, **more):
        return json.dumps(user.event(name, None, None, session="the-same", **more)["output"])

    assert "her words" in searched(ada, "look", event_data={"search": "her words", "most": 5})
    assert "her words" in searched(ada, "arrive") and "her words" not in searched(ben, "arrive")


def test_runs_belong_to_their_user_and_name_nothing_of_the_servers(team):
    ada, ben = Visitor(team, "ada"), Visitor(team, "ben")
    run = ada.batch(tray=(tray := ada.tray(MEDIA / "red-top.png"))).json()
    assert "A red shape" in ada.get(f"page/bench/runs/{run}/export/results.csv").text
    assert ben.get("page/bench/runs").json() == []
    for path in (f"trays/{tray}", f"runs/{run}", f"runs/{run}/pictures/0?side=9", f"runs/{run}/export/results.csv"):
        assert "is gone" in ben.get(f"page/bench/{path}").text
    for path in (f"trays/{tray}/files?path=a", *(f"runs/{run}/{verb}" for verb in ("stop", "repeat", "delete"))):
        assert "is gone" in ben.post(f"page/bench/{path}").text
    assert "reads no folder" in ada.batch(folder=str(MEDIA)).text
    assert "nobody can switch" in ada.batch(tray=tray, variants=[{"model": "/nowhere"}]).text
    assert ada.post("page/models/use", json={"text": "demo"}).status_code in (404, 405)

    suite = ada.post("page/bench/suites", json={}).json()
    cases = [{"file": str(MEDIA / "blue-up.mp4"), "question": "Which way does it move?", "expected": "up"}]
    ada.post(f"page/bench/suites/{suite}", json=ada.get(f"page/bench/suites/{suite}").json() | {"cases": cases})
    run = ada.batch(kind="suite", tray=suite).json()
    assert "blue-up.mp4" in ada.get(f"page/bench/runs/{run}/export/results.jsonl").json()["error"]


def test_each_key_has_its_own_cache(team):
    messages = [{"role": "system", "content": "Be brief. " * 40}, *HELLO]
    usages = [
        client_of(team, key).chat.completions.create(model="m", messages=messages).usage
        for key in ("one", "one", "two")
    ]
    assert [bool(usage.prompt_tokens_details.cached_tokens) for usage in usages] == [False, True, False]
    assert post(team).status_code == Visitor(team, "ada").get("v1/models").status_code == 401
    assert "cache" not in httpx2.get(f"{team}/metrics", headers={"Authorization": "Bearer one"}).text


def test_with_no_key_a_teams_api_is_closed(team, loaded):
    with served(manager_of(loaded), sign_in=True) as address:
        assert "--api-key" in post(address).json()["error"]["message"]


def test_a_password_outlives_a_rise_in_the_cost_of_hashing(tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    set_password("ada", PASSWORD)
    monkeypatch.setattr("core.sharing.accounts.COST", Scrypt(n=2**15, r=8, p=1))
    set_password("ben", PASSWORD)
    assert [account.scrypt.n for account in read_accounts().users.values()] == [2**14, 2**15]
    assert [verified(name, PASSWORD) for name in ("ada", "ben")] == ["ada", "ben"]
