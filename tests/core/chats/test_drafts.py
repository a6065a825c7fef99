"""A draft that several pages change."""

import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from core.chats.drafts import Draft, DraftFile, Drafts
from tests.support.servers import eventually, manager_of, served
from tests.support.visitor import Visitor


def file(name):
    return DraftFile(name=name, digest=name * 64)


@pytest.mark.parametrize(
    ("kept", "before", "now", "merged"),
    [
        ("Hello world", "Hello", "Hello", "Hello world"),
        ("Hello world", "Hello", "", "Hello world"),
        ("Hello world", "Hello", "Hello there", "Hello world\nHello there"),
        ("Hello world\nHello there", "Hello there", "Hello you", "Hello world\nHello you"),
        ("Hello world\nHello there", "Hello world", "", "Hello there"),
        ("Hello", "", "Hello!", "Hello!"),  # the answer to an earlier save was lost
        ("", "Sent elsewhere", "Sent elsewhere", ""),
    ],
)
def test_a_page_replaces_only_the_text_that_it_wrote(tmp_path, kept, before, now, merged):
    drafts = Drafts(tmp_path)
    drafts.change("", "k", Draft(), Draft(text=kept), {})
    drafts.change("", "k", Draft(text=before), Draft(text=now), {})
    assert drafts.read("", "k").text == merged


def test_a_page_adds_and_removes_only_its_own_files(tmp_path):
    drafts = Drafts(tmp_path)
    drafts.change("", "k", Draft(), Draft(files=(file("a"), file("b"))), {})
    for _ in range(2):
        drafts.change("", "k", Draft(files=(file("a"),)), Draft(files=(file("c"),)), {})
    assert drafts.read("", "k").files == (file("b"), file("c"))
    drafts.remove_sent("", "k", "", [file("c").digest])
    assert drafts.read("", "k").files == (file("b"),)


@settings(max_examples=30)
@given(st.lists(st.tuples(st.integers(0, 2), st.text("ab ", max_size=3)), max_size=8))
def test_whatever_the_order_of_saves_each_pages_latest_text_is_kept(tmp_path_factory, edits):
    drafts, pages = Drafts(tmp_path_factory.mktemp("drafts")), [Draft()] * 3
    for page, text in edits:
        now = Draft(text=text and f"{page}{text}{page}")
        drafts.change("", "k", pages[page], now, {})
        pages[page] = now
    assert sorted(drafts.read("", "k").text.splitlines()) == sorted(page.text for page in pages if page.text)


def test_two_mulls_on_one_home_keep_both_drafts(tmp_path):
    def type_on(name):
        drafts = Drafts(tmp_path)
        for count in range(40):
            drafts.change("", "k", Draft(text=name * count), Draft(text=name * (count + 1)), {})

    with ThreadPoolExecutor() as both:
        list(both.map(type_on, "ab"))
    assert sorted(Drafts(tmp_path).read("", "k").text.split()) == ["a" * 40, "b" * 40]


def test_an_abandoned_draft_expires_and_an_error_names_its_field(loaded, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path))
    drafts = Drafts(tmp_path / "drafts")
    for key, days in (("old", 91), ("recent", 89)):
        (index := drafts.path("", key, "draft.json")).parent.mkdir(parents=True)
        index.write_text(Draft(text=key).model_dump_json())
        for path in (index, index.parent):
            os.utime(path, (then := time.time() - days * 24 * 3600, then))
    with served(manager_of(loaded)) as address:
        eventually(lambda: not drafts.read("", "old").text, 5)
        assert Visitor(address).post("page/drafts/a", json={"files": [7]}).json()["problem"].startswith("Files: ")
    assert drafts.read("", "recent").text == "recent"
