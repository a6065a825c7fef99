"""Models for tests: loaded, downloaded, or changed on disk."""

import json
from functools import cache

import pytest
from safetensors.torch import load_file, save_file

from core.models.checking import read_checkpoint
from core.models.families import family_of
from core.models.loading import load_model
from core.models.locate import locate
from core.models.native import NativeModel
from core.models.others.loading import load_other
from core.models.weights import Weights
from core.request.errors import HubError
from core.system.settings import ModelSettings
from tests.support.reference import our_logits
from tests.support.toy import TOY, asking


def fetched(name):
    try:
        return locate(name)
    except HubError as error:
        pytest.skip(f"needs a download: {error}")


def downloaded(name, **settings):
    fetched(name)
    return load_model(name, ModelSettings(**settings))


ODD, ODD_MMPROJ = TOY / "odd-gguf/odd-BF16.gguf", TOY / "odd-gguf/mmproj-odd-F32.gguf"


def load(path, **settings):
    return load_model(str(path), ModelSettings(**settings))


def logits(path, *parts, **settings):
    loaded = load(path, **settings)
    return our_logits(loaded.model, loaded.prompts.build(asking(*parts, "Hello", detail=loaded.detail), 1000))


def edit(path, change):
    settings = json.loads(path.read_bytes())
    path.write_text(json.dumps(change(settings)))


def shard(folder):
    tensors = load_file(folder / "model.safetensors")
    (folder / "model.safetensors").unlink()
    places = {name: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, name in enumerate(tensors)}
    for file in set(places.values()):
        save_file({name: tensor for name, tensor in tensors.items() if places[name] == file}, folder / file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))


def cut(path, share=0.5):
    path.write_bytes(path.read_bytes()[: int(path.stat().st_size * share)])


def text_setting(**changes):
    return lambda folder: edit(folder / "config.json", lambda c: c | {"text_config": c["text_config"] | changes})


@cache
def load_once(path, **settings):
    return load_model(str(path), ModelSettings(**settings))


def built(backend, path, mmproj=None, **others):
    files = locate(str(path), mmproj)
    family = family_of(files.weights)
    checkpoint = read_checkpoint(family, files)
    weights = Weights(path.stem, checkpoint.tensors, backend, **others)
    return NativeModel(family, checkpoint, weights, load_once(path, mmproj=mmproj).prompts.tokenizer)


def prompt_of(folder, parts, detail=None):
    loaded = load_once(folder, dtype="float32")
    return loaded.prompts.build(asking(*parts, detail=detail or loaded.detail), loaded.context)


SMOLVLM, SMOLLM = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct", "HuggingFaceTB/SmolLM2-135M-Instruct"


def through_transformers(name):
    return load_other(fetched(name), ModelSettings(), ())
