"""Searching the hub, and what is said of a model before its download."""

import shutil

import pytest

from core import LoadError
from core.model_store.downloads import fetch
from core.model_store.search import listing_of, search
from core.models.loading import load_model
from core.request.events import silent
from core.system.settings import ModelSettings
from tests.support import random_models
from tests.support.commands import mull
from tests.support.ggufs import rewrite
from tests.support.hub import GGUFS, PARTS, folder_files
from tests.support.models import edit
from tests.support.toy import Q8_0, TOY
from tests.support.whole_models import MODELS, in_mxfp4


def weights_fetched(hub):
    return [file for file, _ in hub.downloads if file.endswith((".gguf", ".safetensors"))]


@pytest.fixture(autouse=True)
def all_are_worth_a_look(monkeypatch):
    monkeypatch.setattr("core.models.locate.WORTH_A_LOOK", 0)


def test_a_search_lists_chat_models_and_each_form_can_be_loaded_by_its_source(hub, monkeypatch):
    hub.add("a/Toy-GGUF", GGUFS)
    hub.add("a/toy-embedder", {})
    hub.tasks["a/toy-embedder"] = "feature-extraction"
    assert [found.repository for found in search(" toy ")] == ["a/Toy-GGUF"]
    monkeypatch.setattr(
        "core.model_store.catalogue.room", lambda _: sum(len(hub.repositories["a/Toy-GGUF"][part]) for part in PARTS)
    )
    listing = listing_of("a/Toy-GGUF", ModelSettings())
    assert (listing.runs, weights_fetched(hub)) == ("kernels", [])
    assert {form.name: form.fit for form in listing.forms}.items() >= {"Q4_K_M": "CPU", "BF16": "no"}.items()
    usual = next(form for form in listing.forms if form.name == "Q4_K_M")
    assert load_model(usual.source, ModelSettings()).prompts.processor
    assert usual.download == sum(len(hub.repositories["a/Toy-GGUF"][file]) for file in weights_fetched(hub))
    assert "a/Toy-GGUF:Q4_K_M" in mull("models", "search", "a/Toy-GGUF").output
    assert "12,345" in mull("models", "search", "toy").output


@pytest.mark.parametrize("name", ["Gemma 4 E2B", "Qwen3-VL with experts", "Qwen4 with experts", "gpt-oss"])
def test_a_familys_checkpoint_is_known_by_its_header(hub, tmp_path, name):
    MODELS[name](tmp_path / "model")
    if name == "gpt-oss":
        in_mxfp4(tmp_path / "model")
    hub.add("a/b", folder_files(tmp_path / "model"))
    listing = listing_of("a/b", ModelSettings())
    assert (listing.runs, [form.source for form in listing.forms], weights_fetched(hub)) == ("kernels", ["a/b"], [])
    assert load_model("a/b", ModelSettings()).backend == "cpu"


def test_a_slow_model_is_said_to_be_before_it_is_fetched(hub, tmp_path):
    random_models.text_model(tmp_path / "model", "phi3")
    hub.add("a/phi", folder_files(tmp_path / "model"))
    assert listing_of("a/phi", ModelSettings()).runs == "transformers"
    warnings = []
    fetch("a/phi", ModelSettings(), silent, lambda text: warnings.append((text, weights_fetched(hub))))
    ((text, before),) = warnings
    assert "through transformers" in text and "1 MB of memory" in text and not before and weights_fetched(hub)


def of_another_architecture(folder):
    return {"a.gguf": rewrite(Q8_0, folder / "a.gguf", {"general.architecture": "granite"})}


def with_an_unknown_setting(folder):
    return {"a.gguf": rewrite(Q8_0, folder / "a.gguf", {"qwen35.attention.clamp_kqv": 8.0})}


def with_code_of_its_own(folder):
    edit(shutil.copytree(TOY / "model", folder / "model") / "config.json", lambda c: c | {"model_type": "novel"})
    return folder_files(folder / "model")


def in_fp8_and_of_no_family(folder):
    random_models.text_model(folder / "model", "phi3")
    edit(folder / "model/config.json", lambda config: config | {"quantization_config": {"quant_method": "fp8"}})
    return folder_files(folder / "model")


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        (of_another_architecture, "architecture granite.*use its safetensors.*Gemma 4"),
        (with_an_unknown_setting, "clamp_kqv"),
        (with_code_of_its_own, "architecture novel.*use a model of one of these"),
        (in_fp8_and_of_no_family, "stored in FP8"),
    ],
)
def test_a_model_that_cannot_run_is_refused_before_its_download(hub, tmp_path, files, cause):
    hub.add("a/b", files(tmp_path))
    for attempt in (lambda: load_model("a/b", ModelSettings()), lambda: fetch("a/b", ModelSettings(), silent, print)):
        with pytest.raises(LoadError, match=f"{cause}.*not downloaded"):
            attempt()
    listing = listing_of("a/b", ModelSettings())
    assert (listing.runs, listing.forms, weights_fetched(hub)) == ("no", [], [])
