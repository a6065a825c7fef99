"""The prefix cache: what is skipped is really skipped, and warm equals cold."""

import os
import shutil
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from PIL import Image

from core import Message, Request, Speed, Stopping, Thinking
from core.engine.cache.disk import DiskCache, ending
from core.engine.cache.store import Store
from core.engine.local import LocalEngine
from core.models.loading import load_model
from core.system.paths import CACHE_RESERVE
from core.system.settings import ModelSettings
from tests.support.servers import eventually
from tests.support.toy import ANSWERS, GREEDY, MEDIA, TOY, request_for, user

TOLERANCE = 0.02  # on logits of about 10: keys are 16-bit, and sums are taken in another order
RED, BLACK, CLIP = MEDIA / "red-top.png", MEDIA / "black-bottom.webp", MEDIA / "blue-up.mp4"


class Watched:
    """The real model, with a count of what it is given."""

    def __init__(self, model):
        self.model, self.read, self.looks, self.logits = model, 0, 0, None

    def __getattr__(self, name):
        return getattr(self.model, name)

    def look(self, media):
        self.looks += 1
        return self.model.look(media)

    def step(self, runs):
        outputs = self.model.step(runs)
        self.read += sum(len(run.chunk.tokens) for run in runs)
        self.logits = outputs[-1].logits.copy()
        return outputs


class Chat:
    def __init__(self, loaded, **settings):
        self.model = Watched(loaded.model)
        self.engine = LocalEngine(replace(loaded, model=self.model), ModelSettings(**settings))
        self.close = self.engine.close

    def read(self, *messages, **more):
        """How many tokens were read, and how many pictures or frame pairs were looked at."""
        request = Request(messages, GREEDY, stopping=Stopping(max_tokens=1), **more)
        self.engine.stream(replace(request, speed=Speed(cache_prompt=False))).result()
        cold, self.model.read, self.model.looks = self.model.logits, 0, 0
        usage = self.engine.stream(request).result().finished.usage
        assert usage.prompt_tokens - usage.cached_tokens == self.model.read
        assert np.abs(self.model.logits - cold).max() < TOLERANCE
        return self.model.read, self.model.looks


@pytest.fixture(autouse=True)
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    return tmp_path / "home/cache"


@pytest.fixture(scope="module")
def toy():
    return load_model(str(TOY / "model"), ModelSettings())


@pytest.fixture(params=["auto", "float32"])
def chat(request):
    with closing(Chat(load_model(str(TOY / "model"), ModelSettings(dtype=request.param)))) as chat:
        yield chat


def said(text):
    return Message("assistant", text, "Some thought that the template drops.")


@pytest.mark.parametrize(
    "media", [[RED], [CLIP], [RED, CLIP], ["Hello " * 300]], ids=["picture", "video", "both", "text"]
)
def test_follow_up_retry_edit_and_branch_read_only_what_is_new(chat, media):
    first = user(*media, "What colour is the shape?")
    assert chat.read(first)[0] > 80
    assert chat.read(first) == (2, 0)
    assert chat.read(first, thinking=Thinking(enable_thinking=False))[1] == 0
    for messages in [
        (first, said("Red."), user("Where is the shape?")),
        (first, said("Red."), user("Find the shape.")),
        (first, said("Blue."), user("Hello")),
        (first, said("Red."), user("Where is the shape?"), said("Top."), user("Hello")),
    ]:
        tokens, looks = chat.read(*messages)
        assert (tokens < 30, looks) == (True, 0)


@pytest.mark.parametrize("media", [RED, CLIP])
def test_an_edited_first_question_keeps_its_media(chat, media):
    chat.read(user(media, "Describe the picture."))
    tokens, looks = chat.read(user(media, "Where is the shape?"))
    assert (tokens < 20, looks) == (True, 0)


def test_a_question_before_its_picture_still_spares_the_vision_tower(chat):
    chat.read(user("Describe the picture.", RED))
    assert chat.read(user("Where is the shape?", RED))[1] == 0


def test_a_system_prompt_and_a_history_read_in_one_go(chat):
    system, history = Message("system", "Be brief. " * 40), [user("Hello " * 40), said("Hello!")]
    chat.read(system, *history, user("What is 2 + 3?"))
    assert chat.read(system, user("Hello"))[0] < 20
    assert chat.read(system, *history, user("What is 1 + 1?"))[0] < 25


def test_pictures_are_told_apart_by_order_and_by_their_last_pixel(chat, tmp_path):
    pixels = np.array(Image.open(RED))
    pixels[-1, -1] = 0
    Image.fromarray(pixels).save(tmp_path / "red-top.png")
    assert chat.read(user(RED, BLACK, "Well?"))[1] == 2
    assert chat.read(user(BLACK, RED, "Well?"))[0] > 160
    assert chat.read(user(tmp_path / "red-top.png", BLACK, "Well?"))[1] == 1


def test_known_answers_are_the_same_warm(engine):
    for _ in range(2):
        replies = [engine.stream(request_for(row)).result() for row in ANSWERS]
        assert [reply.answer for reply in replies] == [row["answer"] for row in ANSWERS]
    assert all(reply.finished.usage.prompt_tokens - reply.finished.usage.cached_tokens == 2 for reply in replies)


def test_owners_share_nothing(chat):
    assert chat.read(user(RED), owner="a") == chat.read(user(RED), owner="b") != chat.read(user(RED), owner="a")


def test_a_restart_keeps_the_cache_and_a_bad_file_is_a_miss(toy, home):
    def after_restart(*messages):
        with closing(Chat(toy)) as chat:
            return chat.read(*messages)

    cold = after_restart(user(CLIP, "Hello"))
    assert after_restart(user(CLIP, "Hello")) == (2, 0)
    for number, path in enumerate(home.iterdir()):
        data = bytearray(path.read_bytes())
        data[-1] ^= 1
        path.write_bytes(data[: len(data) >> number % 2])
    assert after_restart(user(CLIP, "Hello")) == cold
    assert after_restart(user(CLIP, "Hello")) == (2, 0)


def test_snapshots_reach_the_disk_without_a_clean_exit(chat, home):
    chat.read(user("Hello"))
    assert eventually(lambda: list(home.glob("*.state")))


def test_the_preambles_snapshot_holds_nothing_of_the_chat_that_left_it(tmp_path, monkeypatch):
    """It is kept when that chat is erased."""
    template = tmp_path / "own.jinja"
    template.write_text("{{ 'You are helpful. ' * 8 }}{% for message in messages %}{{ message.content }}{% endfor %}")
    loaded = load_model("demo", ModelSettings(template=str(template)))
    kept = []
    monkeypatch.setattr(Store, "put", lambda _, key, tensors, **__: kept.append((key, tensors)))
    for question in ("My name is Ada.", "What is 12 + 34?"):
        with closing(Chat(loaded)) as chat:
            chat.read(user(question), chat="c1")
    first, second = (tensors for key, tensors in kept if not key.endswith(ending("c1")))
    assert [name for name in first if not np.array_equal(first[name], second[name])] == []


def test_changed_weights_do_not_use_old_snapshots(tmp_path):
    folder, counts = shutil.copytree(TOY / "model", tmp_path / "toy"), []
    for time, settings in [(1, {}), (1, {}), (2, {}), (2, {"dtype": "float32"})]:
        os.utime(folder / "model.safetensors", (time, time))
        with closing(Chat(load_model(str(folder), ModelSettings(**settings)))) as chat:
            counts.append(chat.read(user(RED))[1])
    assert counts == [1, 0, 1, 1]


@pytest.mark.parametrize(("settings", "more"), [({"cache_disk": 0}, {}), ({}, {"temporary": True})])
def test_the_disk_can_be_kept_out_of_it(toy, home, settings, more):
    with closing(Chat(toy, **settings)) as chat:
        chat.read(user(RED), **more)
        assert chat.read(user(RED), **more) == (2, 0)
    assert not home.exists()


def test_a_home_that_cannot_be_written_costs_only_the_disk_cache(toy, home):
    home.parent.write_text("a file")
    with closing(Chat(toy, cache_memory=0)) as chat:
        assert chat.read(user(RED)) == chat.read(user(RED))


def entry():
    return {"x": torch.zeros(1000, dtype=torch.uint8)}


def test_memory_drops_the_least_recently_used_and_counts_shared_tensors_once(home):
    store, shared = Store(3000, DiskCache(home, 0)), entry()
    for key, tensors in {"a": entry(), "b": entry(), "c": shared, "d": {"x": shared["x"][:10]}}.items():
        store.put(key, tensors, lasting=True)
    store.get("a")
    store.put("e", entry(), lasting=True)
    store.put("huge", {"x": torch.zeros(9000)}, lasting=True)
    assert (store.keys, store.nbytes) == ({"a", "c", "d", "e"}, 3000)


def test_no_reply_waits_for_the_writing_of_what_is_quick_to_make_again(home):
    store = Store(1000, DiskCache(home, 10**6))
    for key, quick in [("quick", True), ("slow", False), ("latest", True)]:
        store.put(key, entry(), lasting=True, quick=quick)
    assert store.keys == {"slow", "latest"}
    store.write_one()
    assert {path.stem for path in home.iterdir()} == {"slow", "latest"}


def test_what_leaves_memory_spills_to_a_bounded_disk(home):
    store = Store(0, DiskCache(home, 2500))
    for time, key in enumerate("ab"):
        store.put(key, entry(), lasting=True)
        os.utime(home / f"{key}.state", (time, time))
    assert store.get("a") is not None
    store.put("c", entry(), lasting=True)
    assert store.keys == {path.stem for path in home.iterdir()} == {"a", "c"}


class SmallDisk:
    """A disk with `spare` bytes beyond the reserve, less what lies in the folder."""

    def __init__(self, folder, spare):
        self.folder, self.spare = folder, spare

    @property
    def free(self):
        return CACHE_RESERVE + self.spare - sum(path.stat().st_size for path in self.folder.glob("*"))


def test_the_disk_cache_leaves_a_reserve(home, monkeypatch):
    disk = SmallDisk(home, 2500)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    cache = DiskCache(home, 10**9)
    for time, key in enumerate("abcde"):
        cache.put(key, entry())
        os.utime(home / f"{key}.state", (time, time))
        assert disk.free >= CACHE_RESERVE
    assert cache.keys == {path.stem for path in home.iterdir()} == {"d", "e"}
    disk.spare = 0
    cache.put("f", entry())
    assert not list(home.iterdir())


def test_an_idle_cache_gives_way_as_something_else_fills_the_disk(toy, home, monkeypatch):
    disk = SmallDisk(home, 10**9)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: disk)
    monkeypatch.setattr("core.engine.local.DISK_WATCH_SECONDS", 0.01)
    with closing(Chat(toy, cache_memory=0)) as chat:
        chat.read(user(RED))
        assert list(home.iterdir())
        disk.spare = -1
        eventually(lambda: not list(home.iterdir()))
        assert chat.read(user(RED))[1] == 1


def test_long_instructions_are_read_again_only_from_near_a_line_that_varies(engine):
    def usage(minute, **speed):
        system = "Hello there, my friend.\n" * 400 + f"It is 10:{minute}.\n" + "Count to ten.\n" * 80
        messages = [Message("system", system), Message("user", "Hello")]
        request = Request(messages, GREEDY, stopping=Stopping(max_tokens=6), speed=Speed(**speed), owner="agent")
        reply = engine.stream(request).result()
        return reply.finished.usage.prompt_tokens - reply.finished.usage.cached_tokens, reply.reasoning

    after_the_line = engine.text_tokens("Count to ten.\n" * 80) + 20
    (first, _), (second, _), (third, thought) = usage(11), usage(22), usage(33)
    assert first > 5 * after_the_line and second < 2 * after_the_line and third < after_the_line + 48
    assert thought == usage(33, cache_prompt=False)[1]
