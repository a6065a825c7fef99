"""What becomes of a removed user's data."""

import json
import shutil
import time
from contextlib import closing

import pytest

from core.chats.store import ChatStore
from core.sharing.accounts import read_accounts, set_password
from core.system.paths import tag_of
from tests.support.commands import mull
from tests.support.servers import eventually, manager_of, served
from tests.support.toy import MEDIA, RELEASED_HOME, TOY
from tests.support.visitor import PASSWORD, Visitor


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


def chats_of(home, account):
    with closing(ChatStore(home / "chats")) as store:
        return store.listed(f"user:{account}")


def test_erasing_takes_all_that_a_user_had_and_nothing_of_anothers(loaded, home):
    shutil.copytree(RELEASED_HOME, home)
    set_password("ben", PASSWORD, restore=True)
    with served(manager_of(loaded), sign_in=True) as address:
        ada = Visitor(address, "ada")
        ada.post("page/drafts/a", json={"text": "Hers", "files": [{"path": ada.upload(MEDIA / "red-top.png")}]})
        run = ada.batch(tray=ada.tray(MEDIA / "red-top.png")).json()
        assert ada.get(f"page/bench/runs/{run}/pictures/0?side=96").headers["Cache-Control"] == "no-store"
        assert len(list(home.glob(f"*/{tag_of('user:ada')}"))) == 2
        assert "is erased" in mull("users", "remove", "ada", "--erase").stderr
    assert not list(home.glob(f"*/{tag_of('user:ada')}")) and "user:ada" not in (home / "preferences.json").read_text()
    assert not chats_of(home, "ada") and chats_of(home, "ben")
    for name in ("ada", "nobody"):
        assert "No removed user" in mull("users", "add", name, "--restore", input=PASSWORD).stderr
    assert list(read_accounts().users) == ["ben"]


def test_a_user_whom_the_first_release_removed_can_be_erased(home):
    shutil.copytree(RELEASED_HOME, home)
    assert mull("users", "remove", "ben", "--erase").exit_code == 0
    assert chats_of(home, "ada") and not chats_of(home, "ben")


def test_a_removed_user_is_erased_after_thirty_days(loaded, home):
    shutil.copytree(TOY / "home-243fda2", home)
    set_password("ada", PASSWORD)
    (ben,) = read_accounts().removed.values()
    with served(manager_of(loaded), sign_in=True):
        pass
    accounts = json.loads((home / "users.json").read_bytes())
    assert chats_of(home, ben) and accounts["removed_at"][ben] == pytest.approx(time.time(), abs=600)
    accounts["removed_at"][ben] -= 30 * 24 * 3600
    (home / "users.json").write_text(json.dumps(accounts))
    with served(manager_of(loaded), sign_in=True):
        eventually(lambda: not read_accounts().removed)
    assert not chats_of(home, ben) and not (home / "drafts" / tag_of(f"user:{ben}")).exists()
