"""Gemma 4, Qwen3-VL, Mistral, gpt-oss and Qwen4 with all their features, held to transformers and to llama.cpp."""

import base64
import shutil
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import core
from core import Detail, Message, Returns, Speed, Stopping
from core.models.placement import CPU
from tests.support import reference
from tests.support.calling import CLIENT
from tests.support.clips import write_clip
from tests.support.ggufs import converted
from tests.support.models import edit, load
from tests.support.toy import GREEDY, MEDIA, asking, user
from tests.support.upstream import llama_server
from tests.support.whole_models import MODELS, SEEING, in_mxfp4
from ui.chat.page import FOLDER

TEXT = "Count to 40. " * 24  # past a page, the window, and the context that YaRN stretches
ROOMY = Detail(picture_tokens=384)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(name):
        MODELS[name](folder := tmp_path_factory.mktemp("model"))
        return folder

    return make


def parts_for(name):
    return [TEXT, FOLDER / "cat.jpg", MEDIA / "red-top.png", "And these?"] if name in SEEING else [TEXT]


def prompt_of(loaded, parts):
    return loaded.prompts.build(asking(*parts, detail=ROOMY.over(loaded.detail)), 2000)


@cache
@torch.inference_mode()
def theirs(folder, name):
    """The tokens that transformers' own processor makes, and their logits."""
    if name in SEEING:
        return reference.inputs(folder, parts_for(name))["input_ids"][0].numpy(), reference.logits(
            folder, parts_for(name)
        )
    chat = transformers.AutoTokenizer.from_pretrained(folder).apply_chat_template([{"role": "user", "content": TEXT}])
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    return np.array(chat["input_ids"]), model(torch.tensor([chat["input_ids"]])).logits[0].numpy()


def check(path, folder, name, tolerance=2e-3):
    tokens, logits = theirs(folder, name)
    exact, kernels = load(path, dtype="float32"), load(path)
    assert (exact.backend, kernels.backend, kernels.notes) == ("pytorch", CPU, ())
    prompt = prompt_of(exact, parts_for(name))
    is_text = np.array(prompt.tokens) > 0  # Gemma's images have its padding token
    assert len(prompt) == len(tokens) > 128 and np.array_equal(tokens[is_text], np.array(prompt.tokens)[is_text])
    ours = reference.our_logits(exact.model, prompt, 50)
    assert np.abs(ours - logits[:, : ours.shape[1]]).max() < tolerance
    assert reference.divergence(reference.our_logits(kernels.model, prompt, 23), logits) < 1e-3  # a router may flip


@pytest.mark.parametrize("name", MODELS)
def test_logits_match(made, name):
    check(made(name), made(name), name)


@pytest.mark.real
@pytest.mark.parametrize("name", [name for name in MODELS if not name.startswith(("Mistral 7B", "Qwen4"))])
def test_what_llama_cpps_converter_writes_matches_transformers_and_llama_server(made, name, tmp_path, monkeypatch):
    """It writes no window for the first Mistral, and no Qwen4."""
    path = converted(made(name), tmp_path / "a.gguf", sees=name in SEEING)
    check(path, made(name), name, tolerance=2e-2)
    loaded = load(path)
    tokens = prompt_of(loaded, [TEXT]).tokens
    prompts = {length: (tokens[:length], tokens[:length]) for length in (5, 40, len(tokens))}
    if name in SEEING:
        # At a size that neither program changes. Both put the same tokens around a picture.
        size = (960, 672) if "Gemma" in name else (256, 256) if "Qwen" in name else (112, 84)
        Image.open(FOLDER / "cat.jpg").resize(size).save(picture := tmp_path / "a.png")
        data = [base64.b64encode(picture.read_bytes()).decode()]
        sent = {"prompt_string": "Count<__media__>Count", "multimodal_data": data}
        prompts["picture"] = ["Count", *user(picture).attachments, "Count"], sent
    if name == "Gemma 4 E2B":  # llama.cpp knows the causal sizes only by their real widths
        loaded.model.visual.config = loaded.model.visual.config.model_copy(update={"mutual": True})
    monkeypatch.setenv("LLAMA_MEDIA_MARKER", "<__media__>")
    with llama_server(model=path, mmproj=tmp_path / "mmproj-a.gguf" if name in SEEING else None) as (address, _):
        for which, (raw, prompt) in prompts.items():
            built = loaded.prompts.build(core.Request(raw=raw, detail=ROOMY.over(loaded.detail)), 2000)
            ours = reference.our_logits(loaded.model, built)[-1]
            body = {"prompt": prompt, "n_predict": 1, "n_probs": 20, "logit_bias": [[80, 1000]]}
            reply = CLIENT.post(address.replace("v1", "completion"), json=body).json()
            served = {each["id"]: each["logprob"] for each in reply["completion_probabilities"][0]["top_logprobs"]}
            differences = [ours[token] - logprob for token, logprob in served.items() if token < len(ours)]
            assert (reply["tokens_evaluated"], len(differences) > 10) == (len(built), True), which
            assert np.ptp(differences) < (0.2 if which == "picture" else 0.1), which


@pytest.mark.parametrize("name", MODELS)
def test_the_cache_batching_and_drafts_change_nothing(made, name):
    settings = {"stopping": Stopping(max_tokens=6, ignore_eos=True), "returns": Returns(return_logits=True)}
    first = asking(*parts_for(name), **settings)
    later = [*first.messages, Message("assistant", "A cat."), Message("user", "Why?")]
    with closing(core.load(str(made(name)))) as engine:
        engine.stream(first).result()
        cold = engine.stream(
            core.Request(later, GREEDY, speed=Speed(cache_prompt=False, no_speculation=True), **settings)
        ).result()
        written = [token.id for token in cold.tokens]
        speeds = Speed(), Speed(draft_token_ids=[*written[:3], 20, 21, 22])
        streams = [engine.stream(core.Request(later, GREEDY, speed=speed, **settings)) for speed in speeds]
        for warm in [stream.result() for stream in streams]:
            assert warm.finished.usage.cached_tokens > 128 and [token.id for token in warm.tokens] == written
            np.testing.assert_allclose(warm.tokens[-1].vectors["logits"], cold.tokens[-1].vectors["logits"], atol=0.02)


@pytest.mark.parametrize("name", ["Gemma 4 E2B", "Ministral 3"])
@pytest.mark.parametrize("size", [(3000, 200), (17, 90), (2, 3), (900, 700)])
@pytest.mark.parametrize("budget", [16, 100])
def test_an_image_of_any_shape_keeps_to_its_budget(made, name, size, budget, tmp_path):
    Image.new("RGB", size).save(path := tmp_path / "a.png")
    loaded = load(made(name))
    view = loaded.prompts.processor.view(user(path).attachments[0], Detail(picture_tokens=budget).over(loaded.detail))
    assert 0 < len(view.pieces[0].tokens) <= budget


@pytest.mark.parametrize("name", ["Gemma 4 E2B", "Ministral 3"])
def test_a_clip_is_its_frames_within_the_budget(made, name, tmp_path):
    loaded, clip = load(made(name)), write_clip(tmp_path / "a.mp4", 600)
    detail = Detail(video_tokens=500).over(loaded.detail)
    view = loaded.prompts.processor.view(user(clip).attachments[0], detail)
    with_clip, without = (loaded.prompts.build(asking(*parts, "?", detail=detail), 1000) for parts in ([clip], []))
    assert len(view.pieces) > 3 and len(with_clip) - len(without) <= view.tokens <= 500
    assert np.isfinite(reference.our_logits(loaded.model, with_clip)).all()


def test_mxfp4_experts_keep_their_codes(made, tmp_path):
    in_mxfp4(folder := shutil.copytree(made("gpt-oss"), tmp_path / "model"))
    exact, kernels = load(folder, dtype="float32"), load(folder)
    prompt, logits = prompt_of(exact, [TEXT]), theirs(folder, "gpt-oss")[1]
    assert reference.divergence(reference.our_logits(exact.model, prompt), logits) < 1e-7
    assert reference.divergence(reference.our_logits(kernels.model, prompt), logits) < 2e-3
    stacks = [
        step.arguments["matrix"]
        for step in kernels.model.forward.graph.steps
        if {"matrix", "routes"} <= step.arguments.keys()
    ]
    assert {8 * stack.runs[0].tiles.nbytes / (4 * 64 * 96) for stack in stacks} == {4.5}


@pytest.mark.parametrize("block", [None, [32, 48]], ids=["one scale", "blocks"])
def test_fp8_is_read_into_eight_bits(made, block, tmp_path):
    widened, narrow = (shutil.copytree(made("Mistral 7B"), tmp_path / name) for name in ("widened", "narrow"))
    wide = load_file(widened / "model.safetensors")
    codes = dict(wide)
    for name in [name for name in wide if name.endswith("_proj.weight")]:
        down, across = block or wide[name].shape
        scales = (1 + torch.rand(-(-len(wide[name]) // down), -(-wide[name].shape[1] // across))) / 400
        spread = scales.repeat_interleave(down, 0).repeat_interleave(across, 1)[
            : len(wide[name]), : wide[name].shape[1]
        ]
        codes[name] = (wide[name] / spread).to(torch.float8_e4m3fn)
        codes[f"{name}_scale_inv"] = scales if block else scales[0, 0]
        codes[name.replace("weight", "activation_scale")] = torch.tensor(0.1)
        wide[name] = codes[name].float() * spread
    save_file(wide, widened / "model.safetensors")
    save_file(codes, narrow / "model.safetensors")
    (narrow / "consolidated.safetensors").write_text("Mistral's own layout, which is not read")
    edit(
        narrow / "config.json",
        lambda c: c | {"quantization_config": {"quant_method": "fp8", "weight_block_size": block}},
    )
    loaded, exact = load(narrow), load(narrow, dtype="float32")
    assert (
        reference.divergence(
            reference.our_logits(exact.model, prompt_of(exact, [TEXT])), theirs(widened, "Mistral 7B")[1]
        )
        < 1e-3
    )
    matrices = [step.arguments["matrix"] for step in loaded.model.forward.graph.steps if step.op == "matmul"]
    assert {run.layout.bits for matrix in matrices for run in matrix.runs} == {8}
