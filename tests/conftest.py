import functools
import gc
import os
import re
import ssl
import tempfile
import zlib
from contextlib import ExitStack, closing, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

# Before anything is imported: compiled kernels outlive a run, and nothing else does.
os.environ.setdefault("NUMBA_CACHE_DIR", str(Path(__file__).parent.parent / ".pytest_cache" / "kernels"))
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_WAIT_POLICY"] = "PASSIVE"  # a thread that spins would take the other worker's core
    os.environ["MULL_THREADS"] = "1"  # for engines; the tests of kernels and logits use all cores
_scratch = tempfile.TemporaryDirectory()
os.environ |= {
    "MULL_HOME": f"{_scratch.name}/home",
    "MULL_DEVICE": "cpu",
    # So that nothing is downloaded, and whatever models this machine has play no part.
    "MULL_EMBEDDING_MODEL": "chat",
    "MULL_RERANK_MODEL": "chat",
    "MULL_VISION_MODEL": "none",
    "GRADIO_TEMP_DIR": f"{_scratch.name}/gradio",
    "GRADIO_ANALYTICS_ENABLED": "False",
}

import hypothesis
import numpy as np
import pytest
import torch
from httpx2._config import DEFAULT_TIMEOUT_CONFIG

import core
from core.engine.local import LocalEngine
from core.model_store import disk
from core.models.loading import load_model
from core.system.paths import CACHE_RESERVE, spare_bytes
from core.system.settings import ModelSettings
from tests.support.hub import Hub, http_server
from tests.support.scripted import ScriptedModel
from tests.support.servers import manager_of, served

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # here, since other tests import Triton before those in `gpu` do

hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=200)
hypothesis.settings.load_profile("seeded")

# Each HTTP client would read all of the system's certificates again, which takes longer than most requests.
ssl.create_default_context = functools.cache(ssl.create_default_context)
# Any request may be the one that builds the page, which on a busy machine takes longer than a client's five seconds.
DEFAULT_TIMEOUT_CONFIG.read = 60


# Whoever runs the tests may have models in these programs.
disk.LM_STUDIO_POINTER = f"{_scratch.name}/none"
disk.LM_STUDIO_HOMES = disk.OLLAMA_STORES = []
os.environ.pop("OLLAMA_MODELS", None)


def pytest_terminal_summary(terminalreporter, exitstatus):
    """Mull keeps no caches on a nearly full disk, and their tests do not say so when they fail."""
    if exitstatus and spare_bytes(Path(_scratch.name), CACHE_RESERVE) < 1e9:
        terminalreporter.write_line(f"The tests need 3 GB free in {tempfile.gettempdir()}: make room.", red=True)


@pytest.fixture(scope="module", autouse=True)
def old_objects_set_aside():
    """Each load of a model collects garbage, which would go through the millions of objects that imports have left."""
    gc.collect()
    gc.freeze()


@pytest.fixture(scope="session")
def loaded():
    return load_model("demo", ModelSettings())


@pytest.fixture(scope="session")
def engine():
    with closing(core.load("demo")) as engine:
        yield engine


@pytest.fixture(scope="session")
def script(loaded):
    return ScriptedModel(loaded.prompts.tokenizer)


@pytest.fixture
def scripted_engine(loaded, script):
    with closing(LocalEngine(replace(loaded, model=script, identity="scripted"), ModelSettings())) as engine:
        yield engine


@contextmanager
def served_to_all(loaded):
    """It does nothing in the background, since it would do that in the home of whichever test is running."""
    with ExitStack() as stack:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("core.projects.service.Projects.start", lambda _: None)
            patch.setattr("ui.server.expiring", lambda *_: nullcontext())
            address = stack.enter_context(served(manager_of(loaded)))
        yield address


@pytest.fixture(scope="session")
def server(loaded):
    with served_to_all(loaded) as address:
        yield address


@pytest.fixture(scope="session")
def scripted_server(loaded, script):
    with served_to_all(replace(loaded, model=script, identity="scripted", name="scripted")) as address:
        yield address


@pytest.fixture(scope="session")
def llama_cpp():
    """Its templates, vocabularies and media are read in place."""
    if "LLAMA_CPP_SOURCE" not in os.environ:
        pytest.skip("needs llama.cpp's source folder in LLAMA_CPP_SOURCE")
    return Path(os.environ["LLAMA_CPP_SOURCE"])


@pytest.fixture
def point_hub_at(monkeypatch, tmp_path):
    def point(address):
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
        monkeypatch.setattr(
            "huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE",
            address + "/{repo_id}/resolve/{revision}/{filename}",
        )
        monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", address)

    return point


@pytest.fixture
def hub(point_hub_at):
    hub = Hub()
    hub.open.set()
    with http_server(hub.handler()) as address:
        point_hub_at(address)
        yield hub


@pytest.fixture(params=["links", "no links"])
def links(request, monkeypatch):
    """Windows usually allows no symbolic links."""

    def refuse(*_):
        raise OSError("a privilege is not held")

    if request.param == "no links":
        monkeypatch.setattr("pathlib.Path.symlink_to", refuse)


@pytest.fixture
def mull_home(tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    return tmp_path / "home"


@pytest.fixture
def quick_encoders(monkeypatch):
    """An embedder that counts words, and a ranker that counts those in common. The real ones are a download."""

    def words(text):
        return re.findall(r"\w+", text.lower())

    def embed(inputs, *_, **__):
        for (text,) in inputs:
            yield np.bincount([zlib.crc32(word.encode()) % 64 for word in words(text)], minlength=64)[None], 1

    def rank(query, texts, **_):
        return ((len({*words(query)} & {*words(text)}), 1) for text in texts)

    monkeypatch.setattr("core.engine.encoders.Encoders.embedder", lambda *_: SimpleNamespace(embed=embed))
    monkeypatch.setattr("core.engine.encoders.Encoders.ranker", lambda *_: SimpleNamespace(rank=rank))
    monkeypatch.setattr("core.projects.indexer.QUIET_SECONDS", 0.05)
