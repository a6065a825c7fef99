"""A request that names an embedder or a reranker on this machine gets that one, or an error."""

import weakref
from contextlib import closing, contextmanager

import numpy as np
import ollama
import pytest

from core.engine.manager import ModelManager
from core.models.locate import locate
from core.system.settings import ModelSettings
from tests.support import encoders
from tests.support.calling import answer, client_of, send
from tests.support.hub import folder_files, pull
from tests.support.servers import eventually, served

TEXT = "a b c z z y d e a f"


@pytest.fixture
def theirs(hub, mull_home, tmp_path, monkeypatch):
    """Three encoders in the hub's cache and two in Ollama's store, and what transformers gives for them."""
    found = {
        "one": encoders.embedder(tmp_path / "one"),
        "two": encoders.embedder(tmp_path / "two", seed=1),
        "judge": encoders.reranker(tmp_path / "judge"),
    }
    for name in found:
        hub.add(f"ada/{name}", folder_files(tmp_path / name))
        locate(f"ada/{name}")
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    for name, architecture in {"nomic": "nomic-bert", "odd": "gemma-embedding"}.items():
        found[name] = encoders.nomic_gguf(tmp_path / "a.gguf", architecture)
        pull(store, f"library/{name}/latest", model=tmp_path / "a.gguf")
    return found


@contextmanager
def serving(shared=False, **settings):
    with closing(manager := ModelManager(ModelSettings(model="demo", embedding_model="ada/one", **settings))):
        manager.load()
        with served(manager, no_sign_in=shared) as address:
            yield address, manager


def test_each_name_gets_its_own_model(theirs):
    with serving() as (address, _):
        for name, meant in {"ada/two": "two", "TWO": "two", "one": "one", "any": "one", "demo": "one"}.items():
            reply = client_of(address).embeddings.create(model=name, input=TEXT)
            assert reply.model == meant
            np.testing.assert_allclose(reply.data[0].embedding, theirs[meant](TEXT), atol=3e-3)
        assert ollama.Client(address).pull("nomic").status == "success"
        reply = ollama.Client(address).embed("nomic", [TEXT, long := " ".join([TEXT] * 60)])
        assert (reply.model, reply.prompt_eval_count) == ("nomic:latest", 12 + 602)
        np.testing.assert_allclose(reply.embeddings, [theirs["nomic"](text) for text in (TEXT, long)], atol=3e-3)
        (ranked,) = answer(address, "/rerank", model="judge", query="a b", documents=[TEXT])["results"]
        assert ranked["relevance_score"] == pytest.approx(theirs["judge"]("a b", TEXT), abs=0.02)
        assert [model.id for model in client_of(address).models.list()] == ["demo"]


def test_one_that_cannot_run_is_refused_and_no_other_answers(theirs):
    with serving() as (address, _):
        with pytest.raises(ollama.ResponseError, match=r"odd:latest could not be loaded.*gemma-embedding"):
            ollama.Client(address).embed("odd", TEXT)
        assert "two has no layers that score" in send(address, "/rerank", model="two", query="a", texts=["b"]).text


def test_a_shared_server_offers_only_those_that_are_allowed(theirs, tmp_path):
    encoders.embedder(tmp_path / "own")
    with serving(shared=True, allow_model=["ada/two", str(tmp_path / "own")]) as (address, _):
        asked = (answer(address, "/v1/embeddings", model=name, input=TEXT) for name in ("two", "own", "nomic"))
        assert [reply["model"] for reply in asked] == ["two", "own", "one"]


def test_a_named_one_goes_once_it_is_idle_and_the_flags_stays(theirs):
    with serving(keep_alive=0.1) as (_, manager):
        named, usual = (weakref.ref(manager.encoders.embedder(name=name)) for name in ("two", "one"))
        eventually(lambda: named() is None)
        assert usual() is manager.encoders.embedder()
