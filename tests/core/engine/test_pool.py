"""Several models in memory: who is loaded, who makes room, and that each request gets its own."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from core import Sampling, Stopping
from core.conversation.exchange import TurnOptions
from core.conversation.service import ChatService, Visit
from core.engine.manager import ModelManager
from core.engine.pool import WAITING
from core.request.errors import LoadError
from core.sharing.policy import Policy
from core.system.settings import ModelSettings
from tests.support.calling import CLIENT, HELLO, answer, client_of, send
from tests.support.models import ODD
from tests.support.servers import eventually, served
from tests.support.toy import TOY, asking

SOURCES = {"demo": "demo", "toy-Q4_K_M": str(TOY / "gguf/toy-Q4_K_M.gguf"), "odd-BF16": str(ODD)}
_, SMALL, RANDOM = SOURCES.values()
GREEDY = {"messages": HELLO, "max_tokens": 12, "temperature": 0, "logprobs": True, "enable_thinking": False}


def started(**settings):
    manager = ModelManager(ModelSettings(**{"model": "demo", "allow_model": [SMALL, RANDOM]} | settings))
    manager.load()
    return closing(manager)


def in_memory(manager):
    return {slot.source for slot in manager.pool.slots}


def test_eight_clients_alternate_between_three_models_in_memory_for_two(monkeypatch):
    most = []
    with started() as manager, served(manager) as address:
        monkeypatch.setattr("core.models.loading.fits_now", lambda *_: len(manager.pool.slots) < 2)
        assert [model.id for model in client_of(address).models.list()] == list(SOURCES)

        def ask(name):
            reply = answer(address, "/v1/chat/completions", model=name, **GREEDY)
            most.append(len(manager.pool.slots))
            return reply["model"], round(reply["choices"][0]["logprobs"]["content"][0]["logprob"], 6)

        alone = {name: ask(name) for name in SOURCES}
        assert [name for name, _ in alone.values()] == list(SOURCES) and len({own for _, own in alone.values()}) == 3
        turns = [[list(SOURCES)[(client + turn) % 3] for turn in range(3)] for client in range(8)]
        with ThreadPoolExecutor(8) as clients:
            replies = list(clients.map(lambda names: list(map(ask, names)), turns))
        assert replies == [[alone[name] for name in names] for names in turns] and max(most) == 2
        assert ask("gpt-4") == ask("DEMO:latest") == alone["demo"]


def test_the_least_recently_used_makes_room_but_never_in_mid_reply():
    with started(max_models=2) as manager, ThreadPoolExecutor(1) as other:
        manager.lease(SMALL).release()
        manager.lease(RANDOM).release()
        assert in_memory(manager) == {SMALL, RANDOM} and manager.info.name == "demo"
        manager.check()
        endless = asking("a", sampling=Sampling(temperature=1), stopping=Stopping(ignore_eos=True))
        with manager.lease(SMALL) as small, manager.lease(RANDOM) as random:
            streams, stages = [small.stream(endless), random.stream(endless)], []
        waiting = other.submit(manager.lease, "", stages.append)
        eventually(lambda: WAITING in stages)
        assert not waiting.done() and not any(stream.done for stream in streams)
        for stream in streams:
            stream.cancel()
        assert waiting.result().engine.info.name == "demo" and not any(stream.interruption for stream in streams)


def test_an_idle_model_is_unloaded_and_the_caches_share_one_budget():
    with started(keep_alive=0.2, cache_memory=100) as manager:
        with manager.lease(SMALL):
            assert [slot.engine.store.budget for slot in manager.pool.slots] == [50_000_000] * 2
        eventually(lambda: in_memory(manager) == {"demo"})
        eventually(lambda: manager.engine.store.budget == 100_000_000)


def test_a_model_that_is_held_is_not_waited_for_by_its_holder():
    with started(max_models=1) as manager, manager.lease(), pytest.raises(LoadError, match="do not fit"):
        manager.lease(SMALL, beside="demo")


def test_a_loaded_model_becomes_the_default_as_it_is():
    with started() as manager:
        with manager.lease(SMALL) as small:
            manager.load(name=SMALL)
        assert manager.engine is small and in_memory(manager) == {SMALL}


def test_a_shared_server_offers_only_what_its_operator_allows():
    with started(allow_model=[]) as manager, served(manager, no_sign_in=True) as address:
        assert [model.id for model in client_of(address).models.list()] == ["demo"]
        assert answer(address, "/v1/chat/completions", model=SMALL, **GREEDY)["model"] == "demo"
        assert send(address, "/api/pull", model="some/model").status_code == 403


def test_a_name_starts_no_download_and_a_broken_model_gives_no_500(hub, tmp_path):
    hub.add("a/toy", {path.name: path for path in (TOY / "model").iterdir()})
    shutil.copy(SMALL, broken := tmp_path / "broken.gguf")
    with started(allow_model=["a/toy", str(broken)]) as manager, served(manager) as address:
        assert answer(address, "/v1/chat/completions", model="a/toy", **GREEDY)["model"] == "demo"
        assert not (tmp_path / "hub").exists()
        broken.write_bytes(broken.read_bytes()[:100_000])
        refusal = send(address, "/v1/chat/completions", model="broken", **GREEDY)
        assert refusal.status_code == 503 and "broken could not be loaded" in refusal.text
        assert CLIENT.get(f"{address}/health").is_success


def test_a_chat_goes_on_with_the_model_that_last_answered_in_it(tmp_path):
    options = TurnOptions(think=False)
    with started() as manager, closing(ChatService(manager, tmp_path, Policy())) as service:

        def asked(visit):
            eventually(lambda: service.replies.of(visit.chat) is None)
            service.ask(visit, options, "Hello", [])
            eventually(lambda: service.replies.of(visit.chat) is None)
            return service.chat(visit).branch[-1].reply.model

        visit = Visit("")
        assert asked(visit) == "demo"
        service.ask_another_model(visit, options, visit.last, SMALL)
        assert (asked(visit), asked(Visit("")), manager.status.source) == ("toy-Q4_K_M", "demo", "demo")
        service.open(later := Visit(""), visit.chat)
        assert asked(later) == "toy-Q4_K_M"
        later.takes_default = True
        assert asked(later) == asked(later) == "demo"
        assert not any(slot.leases for slot in manager.pool.slots)
