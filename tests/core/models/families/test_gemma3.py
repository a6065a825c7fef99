"""Gemma 3 with its vision tower, held to transformers on random weights. `test_families.py` has its text alone."""

import shutil
from contextlib import closing

import gguf
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import core
from core import Message, Returns, Speed, Stopping
from core.prompt.segments import Media
from tests.support import random_models, reference
from tests.support.clips import write_clip
from tests.support.ggufs import converted
from tests.support.models import edit, load
from tests.support.toy import MEDIA, asking, user
from ui.chat.page import FOLDER

PARTS = ["Count to 40. " * 30, FOLDER / "cat.jpg", MEDIA / "red-top.png", "And these?"]  # past a page and the window
OLLAMA_NAMES = {"patch_embd": "patch_embedding", "position_embd": "position_embedding", ".ln": ".layer_norm"}
OLLAMA_NAMES |= {"post_ln": "post_layernorm", "attn_out": "attn_output", "ffn_up": "mlp.fc1", "ffn_down": "mlp.fc2"}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gemma")
    random_models.gemma3(folder)
    return folder


def as_gguf(folder, target):
    random_models.gemma3_mmproj(reference.model(folder), target / "mmproj.gguf")
    return random_models.as_gguf(reference.model(folder), folder, target / "model.gguf")


def as_first_published(folder, target):
    """With the tensors' names of that time, and a config that leaves out all that is usual."""
    target = shutil.copytree(folder, target / "old")
    tensors = {}
    for name, parameter in reference.model(folder).named_parameters():
        name = name.removeprefix("model.").replace("language_model.", "language_model.model.")
        tensors[name.replace("vision_tower.", "vision_tower.vision_model.")] = parameter.detach()
    save_file(tensors, target / "model.safetensors")
    edit(target / "config.json", lambda config: config | {"text_config": random_models.SIZES | random_models.GEMMA})
    return target


def as_ollama_blob(folder, target):
    """One file, with no template, no epsilon and no word of its rotary scaling."""
    reader = gguf.GGUFReader(random_models.as_gguf(reference.model(folder), folder, target / "text"))
    left_out = ("GGUF.", "general.", "tokenizer.chat_template", "gemma3.rope.", "gemma3.attention.layer_norm")
    metadata = {key: field.contents() for key, field in reader.fields.items() if not key.startswith(left_out)}
    settings, tower = random_models.gemma3_tower(reference.model(folder))
    metadata |= {f"gemma3.vision.{key}": value for key, value in settings.items()} | {"gemma3.mm.tokens_per_image": 16}
    for usual, own in (*OLLAMA_NAMES.items(), ("mm.", "mm.mm_")):
        tower = {name.replace(usual, own): values for name, values in tower.items()}
    tensors = {tensor.name: tensor.data for tensor in reader.tensors}
    return random_models.write(target / "blob.gguf", "gemma3", metadata, tensors | tower)


def by_llama_cpps_converter(folder, target):
    return converted(as_first_published(folder, target), target / "a.gguf", sees=True)


def pixels_of(prompt):
    squares = np.concatenate([segment.inputs for segment in prompt.segments if isinstance(segment, Media)])
    return torch.from_numpy(squares / 127.5 - 1).float().permute(0, 3, 1, 2)


@torch.inference_mode()
def their_logits(folder, prompt):
    model, tokens = reference.model(folder), torch.tensor([prompt.tokens])
    is_image = (tokens == model.config.image_token_id).long()
    return model(tokens, pixel_values=pixels_of(prompt), token_type_ids=is_image).logits[0].numpy()


@pytest.mark.parametrize(
    "form",
    [
        pytest.param(lambda folder, _: folder, id="safetensors"),
        as_first_published,
        as_gguf,
        as_ollama_blob,
        pytest.param(by_llama_cpps_converter, marks=pytest.mark.real),
    ],
)
def test_logits_match_over_images(folder, form, tmp_path):
    path = form(folder, tmp_path)
    exact, kernels = load(path, dtype="float32"), load(path)
    assert (exact.backend, kernels.backend, kernels.notes) == ("pytorch", "cpu", ())
    prompt = exact.prompts.build(asking(*PARTS, detail=exact.detail), 1000)
    assert prompt.tokens == reference.inputs(folder, PARTS)["input_ids"][0].tolist() and len(prompt) > 150
    theirs = their_logits(folder, prompt)
    ours = reference.our_logits(exact.model, prompt, 11)
    rounding = 10 if form is by_llama_cpps_converter else 1  # it keeps the projection in 16 bits
    assert np.abs(ours - theirs[:, : ours.shape[1]]).max() < 1e-3 * rounding
    assert reference.divergence(reference.our_logits(kernels.model, prompt, 7), theirs) < 1e-5


@pytest.mark.parametrize("size", [(320, 256), (100, 100), (17, 90), (2, 3)])
def test_pixels_are_the_processors(folder, size, tmp_path):
    Image.open(FOLDER / "cat.jpg").resize(size).save(path := tmp_path / "a.png")
    loaded = load(folder)
    prompt = loaded.prompts.build(asking(path, detail=loaded.detail), 1000)
    assert (pixels_of(prompt) - reference.inputs(folder, [path])["pixel_values"]).abs().mean() < 0.01


def test_a_clip_is_its_frames_within_the_budget(folder, tmp_path):
    loaded, clip = load(folder), write_clip(tmp_path / "a.mp4", 600)
    detail = core.Detail(video_tokens=200).over(loaded.detail)
    view = loaded.prompts.processor.view(user(clip).attachments[0], detail)
    with_clip, without = (loaded.prompts.build(asking(*parts, "?", detail=detail), 1000) for parts in ([clip], []))
    assert len(view.pieces) > 3 and len(with_clip) - len(without) <= view.tokens <= 200


def test_a_follow_up_resumes_from_the_cache_past_the_window_and_gives_the_same_logits(folder):
    settings = {"stopping": Stopping(max_tokens=1), "returns": Returns(return_logits=True)}
    first = asking(*PARTS, **settings)
    later = [*first.messages, Message("assistant", "A cat."), Message("user", "Why?")]
    with closing(core.load(str(folder))) as engine:
        engine.stream(first).result()
        warm, cold = (
            engine.stream(core.Request(later, speed=Speed(cache_prompt=cached), **settings)).result()
            for cached in (True, False)
        )
    assert warm.finished.usage.cached_tokens > 150 and cold.finished.usage.cached_tokens == 0
    np.testing.assert_allclose(warm.tokens[0].vectors["logits"], cold.tokens[0].vectors["logits"], atol=2e-3)


def test_the_sizes_that_do_not_see_have_one_token_more_than_their_embedding(folder, tmp_path):
    size = load(folder).prompts.tokenizer.size
    random_models.text_model(tmp_path, "gemma3_text", **random_models.GEMMA, vocab_size=size - 1)
    shutil.copy(folder / "tokenizer.json", tmp_path)
    assert load(tmp_path).backend == "cpu"
