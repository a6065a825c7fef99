"""The store of chats, its search and its exports."""

import json
import shutil
import sqlite3
import time
import zipfile
from contextlib import closing

import pytest
from hypothesis import given
from hypothesis import strategies as st

from core import Attachment, MullError, RequestError
from core.chats import database
from core.chats.archive import as_markdown, missing_files, read_archive, write_archive
from core.chats.records import SavedReply
from core.chats.store import ChatStore
from core.system.files import damage_notices
from core.system.preferences import changing_preferences, read_preferences
from tests.support.toy import MEDIA, RELEASED_HOME

pytestmark = pytest.mark.unit

RED, BLUE = (Attachment.from_path(MEDIA / name) for name in ("red-top.png", "blue-up.mp4"))


@pytest.fixture
def store(tmp_path):
    with closing(ChatStore(tmp_path / "chats")) as store:
        yield store


def said(store, chat, parent, question, answer="", files=(), owner=""):
    turn = store.add(owner, chat, parent and parent.id, question, files)
    store.save(turn.model_copy(update={"reply": SavedReply(state="stop", reasoning="Hm.\n\nYes.", answer=answer)}))
    return turn


def questions(store, chat):
    return [turn.question for turn in store.chat("", chat).branch]


def found(store, typed):
    return [chat.id for chat in store.listed("", typed)]


def test_a_branch_is_shown_as_far_as_its_latest_turn(store):
    first = said(store, "a", None, "1")
    old = said(store, "a", first, "2")
    said(store, "a", old, "3")
    said(store, "a", old, "3 again")
    said(store, "a", first, "2 edited")
    assert questions(store, "a") == ["1", "2 edited"]
    store.show(store.chat("", "a"), old.id)
    assert questions(store, "a") == ["1", "2", "3 again"]
    store.show(store.chat("", "a"), said(store, "b", None, "another's").id)
    assert questions(store, "a") == ["1", "2", "3 again"]


def test_chats_are_listed_by_recency_for_their_owner_only(store):
    first = said(store, "a", None, "  Two\nlines " + "x" * 200)
    said(store, "b", None, "", files=[RED])
    said(store, "c", None, "secret", owner="other")
    said(store, "a", first, "more")
    store.rename("", "c", "mine")
    store.set_deleted("", "c", deleted=True)
    assert [chat.title[:11] for chat in store.listed("")] == ["Two lines x", "red-top.png"]
    assert (store.chat("", "c"), found(store, "secret"), store.chat("other", "c").title) == (None, [], "secret")


@pytest.mark.parametrize(
    ("typed", "chats"),
    [("CAFE", "a"), ("bake bre", "a"), ("世界", "b"), ("界", "b"), ("界世", ""), ("好 model", "b"), ("renamed", "a"),
     ("red-top", "b"), ("cafe OR 世界", ""), ('"cafe', "a"), ("*", ""), ("br", "a"), ("zq", ""),
     ("🥖", "a"), ("☕", ""), ("bread🥖", "a"), ("bread☕", "")],
)  # fmt: skip
def test_search(store, typed, chats):
    said(store, "a", None, "Where is the café?", "They bake bread. 🥖")
    said(store, "b", None, "用model问好", "你好，世界！", [RED])
    store.rename("", "a", "Renamed")
    assert found(store, typed) == list(chats)


@given(st.text(st.characters(), max_size=30))
def test_any_text_can_be_kept_and_searched_for(tmp_path_factory, text):
    with closing(ChatStore(tmp_path_factory.getbasetemp(), in_memory=True)) as store:
        said(store, "a", None, f"word {text}")
        assert found(store, text) in ([], ["a"])
        assert questions(store, "a") == [f"word {text}".encode(errors="replace").decode()]


def test_deleting_can_be_undone_until_it_erases_text_and_unshared_media(store, tmp_path):
    said(store, "a", None, "zyzzyva", "quokka", [RED, BLUE])
    said(store, "b", None, "other", files=[RED, RED])
    assert len(list(store.files.folder.iterdir())) == 2
    store.set_deleted("", "a", deleted=True)
    assert (found(store, "zyzzyva"), store.purge(time.time() - 60)) == ([], [])
    store.set_deleted("", "a", deleted=False)
    assert found(store, "zyzzyva") == ["a"]
    store.set_deleted("", "a", deleted=True)
    assert store.purge(time.time()) == ["a"]
    assert [path.name for path in store.files.folder.iterdir()] == [RED.digest]
    left = b"".join(path.read_bytes() for path in (tmp_path / "chats").glob("chats.sqlite*"))
    assert (b"other" in left, b"zyzzyva" in left, b"quokka" in left) == (True, False, False)


def test_an_export_imports_again_whole(store, tmp_path):
    first = said(store, "a", None, "What?", "Red.", [RED, BLUE])
    shown = said(store, "a", first, "Sure?", "Yes.")
    said(store, "a", first, "Really?")
    store.show(store.chat("", "a"), shown.id)
    write_archive(store, chat := store.chat("", "a"), tmp_path / "a.zip")
    with closing(ChatStore(tmp_path / "elsewhere")) as other:
        assert other.chat("", read_archive(other, "", tmp_path / "a.zip")).turns == chat.turns
        assert other.files.path(BLUE.digest).read_bytes() == BLUE.source.read_bytes()
    assert questions(store, read_archive(store, "", tmp_path / "a.zip")) == ["What?", "Sure?"]
    assert as_markdown(chat).startswith(
        "# What?\n\n## You\n\nAttached: red-top.png\n\nAttached: blue-up.mp4\n\n"
        "What?\n\n## Assistant\n\n> Hm.\n>\n> Yes.\n\nRed.\n\n## You"
    )


def test_an_export_leaves_out_a_missing_file_and_gives_no_way_to_anothers_copy(store, tmp_path):
    said(store, "a", None, "What?", files=[RED, BLUE])
    store.files.remove(RED.digest)
    chat = store.chat("", "a")
    assert missing_files(store, chat) == {RED.digest: "red-top.png"}
    write_archive(store, chat, tmp_path / "a.zip")
    (turn,) = store.chat("other", read_archive(store, "other", tmp_path / "a.zip")).turns
    assert [file.name for file in turn.files] == ["red-top.png", "blue-up.mp4"]
    assert store.holds("other", BLUE.digest) and not store.holds("other", RED.digest)


def test_what_the_release_stored_opens(tmp_path):
    with closing(ChatStore(shutil.copytree(RELEASED_HOME / "chats", tmp_path / "chats"))) as store:
        imported = read_archive(store, "user:ada", RELEASED_HOME / "export.zip")
        for chat in ("adaada", imported):
            (turn,) = store.chat("user:ada", chat).turns
            assert turn.reply.answer == "A red shape." and store.files.path(turn.files[0].digest).exists()
        assert len(store.listed("user:ada", "shape")) == 2


def test_a_search_names_the_turn_that_matches(store):
    hidden = said(store, "a", None, "Hello", "A zebra.")
    said(store, "a", None, "Hello", "A horse.")
    assert [chat.turn for chat in store.listed("", "zebra")] == [hidden.id]


@pytest.mark.parametrize(
    ("damage", "min_kept"),
    [(lambda data: b"", 0), (lambda data: b"nonsense" * 99, 0), (lambda data: data[:-4096] + b"?" * 4096, 25),
     (lambda data: data[:-8192], 25)],
    ids=["emptied", "overwritten", "one bad page", "cut short"],
)  # fmt: skip
def test_a_damaged_database_is_set_aside_whole_and_saving_goes_on(tmp_path, monkeypatch, damage, min_kept):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    with closing(ChatStore(tmp_path / "chats")) as store:
        for number in range(30):
            said(store, str(number), None, "What?", "Long. " * 500, [RED])
    file = tmp_path / "chats" / "chats.sqlite"
    file.write_bytes(damaged := damage(file.read_bytes()))
    with closing(ChatStore(tmp_path / "chats")) as store:
        assert len(store.listed("", "long")) >= min_kept
        assert store.files.path(RED.digest).exists() == bool(min_kept)
        said(store, "new", None, "Again")
    (aside,) = tmp_path.glob("chats.damaged-*")
    assert (aside / "chats.sqlite").read_bytes() == damaged and (aside / "media" / RED.digest).exists()
    assert aside.name in damage_notices()[0]


def test_a_recovery_that_is_cut_off_goes_on_at_the_next_start(tmp_path, monkeypatch):
    with closing(ChatStore(tmp_path / "chats")) as store:
        said(store, "a", None, "What?")
        said(store, "b", None, "What?", files=[RED])

    def full_disk(*_):
        raise OSError(28, "No space left on device")

    with monkeypatch.context() as patch:
        patch.setattr("core.chats.database._is_damaged", lambda _: True)
        patch.setattr("core.chats.store.Files.add", full_disk)
        with pytest.raises(MullError, match="free space"):
            ChatStore(tmp_path / "chats")
    with closing(ChatStore(tmp_path / "chats")) as store:
        assert {chat.id for chat in store.listed("")} == {"a", "b"} and store.files.path(RED.digest).exists()


@pytest.mark.parametrize("damaged", [b"", b'{"model": "a', b'{"people": 3}', b"\xff\x00\x81"])
def test_damaged_preferences_are_set_aside_whole_and_saving_goes_on(tmp_path, monkeypatch, damaged):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    (tmp_path / "preferences.json").write_bytes(damaged)
    with changing_preferences() as preferences:
        preferences.model = "demo"
    (aside,) = tmp_path.glob("preferences.json.damaged-*")
    assert (read_preferences().model, aside.read_bytes()) == ("demo", damaged) and aside.name in damage_notices()[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_preferences_that_notepad_saved_are_not_damaged(tmp_path, monkeypatch, encoding):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    (tmp_path / "preferences.json").write_text('{"model": "demo"}', encoding)
    assert read_preferences().model == "demo"


def test_an_archive_that_grows_as_it_is_read_can_be_refused(store, tmp_path):
    said(store, "a", None, "What? " * 1000)
    write_archive(store, store.chat("", "a"), plain := tmp_path / "a.zip")
    with zipfile.ZipFile(plain) as source, zipfile.ZipFile(tmp_path / "b.zip", "w", zipfile.ZIP_DEFLATED) as compressed:
        compressed.writestr("chat.json", source.read("chat.json"))
    assert read_archive(store, "", plain, compressed=False) and read_archive(store, "", tmp_path / "b.zip")
    with pytest.raises(RequestError, match="has been compressed"):
        read_archive(store, "", tmp_path / "b.zip", compressed=False)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda index, files: index.update(format=3), "newer Mull"),
        (lambda index, files: index["chat"]["turns"][0].update(parent=1), "out of order"),
        (lambda index, files: index["chat"].update(leaf=9), "last turn is missing"),
        (lambda index, files: index["chat"]["turns"][0]["files"][0].update(digest="../x"), "pattern"),
        (lambda index, files: files.update({f"media/{RED.digest}": b"other"}), "has been changed"),
        (lambda index, files: files.pop(f"media/{RED.digest}"), "no item named"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_export_changes_nothing(store, tmp_path, damage, message):
    said(store, "a", None, "What?", files=[RED, BLUE])
    write_archive(store, store.chat("", "a"), tmp_path / "a.zip")
    with zipfile.ZipFile(tmp_path / "a.zip") as archive:
        files = {name: archive.read(name) for name in archive.namelist()}
    damage(index := json.loads(files["chat.json"]), files)
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        for name, data in (files | {"chat.json": json.dumps(index)}).items():
            archive.writestr(name, data)
    with closing(ChatStore(tmp_path / "elsewhere")) as other:
        with pytest.raises(RequestError, match=message):
            read_archive(other, "", tmp_path / "a.zip")
        assert (other.listed(""), list(other.files.folder.glob("*"))) == ([], [])


def test_migrations_keep_old_rows_and_a_failed_one_changes_nothing(store, tmp_path, monkeypatch):
    said(store, "a", None, "Old")
    known, folder = database.MIGRATIONS, tmp_path / "chats"
    monkeypatch.setattr(database, "MIGRATIONS", [*known, "DELETE FROM chats; nonsense"])
    with pytest.raises(MullError, match="cannot be opened"):
        ChatStore(folder)
    monkeypatch.setattr(database, "MIGRATIONS", [*known, "ALTER TABLE chats ADD COLUMN colour INTEGER"])
    with closing(ChatStore(folder)) as upgraded, closing(sqlite3.connect(folder / "chats.sqlite")) as plain:
        assert (questions(upgraded, "a"), plain.execute("SELECT colour FROM chats").fetchall()) == (["Old"], [(None,)])
    monkeypatch.setattr(database, "MIGRATIONS", known)
    with pytest.raises(MullError, match="newer Mull"):
        ChatStore(folder)


def test_a_chat_in_use_does_not_expire(store):
    for chat in "ab":
        said(store, chat, None, "Hello")
    assert (store.expire(time.time() + 1, in_use={"a"}), found(store, "")) == (["b"], ["a"])
