"""Qwen3.5's files as they are published: by Qwen, by llama.cpp's converter, by Ollama and for MLX."""

import shutil
from contextlib import closing
from dataclasses import replace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind

from core import LoadError, Message, Request, Sampling, Stopping, Thinking
from core.engine.local import LocalEngine
from core.model_store.disk import in_folder
from core.models.families import qwen3_5
from core.prompt.chat import Template
from core.sampling.defaults import QWEN
from core.system.settings import ModelSettings
from core.weights.gguf_file import read_gguf
from tests.support import random_models
from tests.support.ggufs import rewrite
from tests.support.models import ODD, ODD_MMPROJ, edit, load, logits, text_setting
from tests.support.toy import MEDIA, MMPROJ, Q8_0, TOY, asking

PICTURE = MEDIA / "red-top.png"
OLLAMAS_NAMES = {
    "v.position_embd": "v.pos_embed",
    "v.patch_embd": "v.patch_embed",
    "v.post_ln": "v.merger.norm",
    "mm.0": "v.merger.linear_fc1",
    "mm.2": "v.merger.linear_fc2",
    "ffn_up": "mlp.linear_fc1",
    "ffn_down": "mlp.linear_fc2",
    "ln1": "norm1",
    "ln2": "norm2",
}


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TOY / "model", tmp_path / "toy")


def arrays(path):
    return {tensor.name: gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in gguf.GGUFReader(path).tensors}


def ollama_blob(folder):
    """The odd model and its tower in one file, laid out as Ollama's converter does it."""
    tensors = {name.replace("ssm_dt.bias", "ssm_dt"): values for name, values in arrays(ODD).items()}
    tensors["mtp.fc.weight"] = np.ones((64, 128), np.float32)
    tower = arrays(ODD_MMPROJ)
    frames = np.stack([tower["v.patch_embd.weight"], tower.pop("v.patch_embd.weight.1")], 2)
    tower["v.patch_embd.weight"] = frames.reshape(-1, 2, 16, 16)
    for name, values in tower.items():
        for theirs, ollamas in OLLAMAS_NAMES.items():
            name = name.replace(theirs, ollamas)
        if "attn_qkv" in name:
            tensors |= {name.replace("qkv", x): own for x, own in zip("qkv", np.split(values, 3), strict=True)}
        else:
            tensors[name] = values
    vision = read_gguf(ODD_MMPROJ).under("clip.vision.")
    keys = ("block_count", "embedding_length", "attention.head_count", "patch_size", "spatial_merge_size")
    own = {f"vision.{key}": vision[key] for key in keys} | {
        "vision.num_channels": 3,
        "attention.head_count_kv": [0, 0, 0, 1],
        "rope.dimension_sections": [11, 11, 10],
        "mrope_sections": [11, 11, 10],
        "rope.mrope_interleaved": True,
        "ssm.v_head_reordered": True,
        "feed_forward_length": 0,
        "norm_top_k_prob": True,
        "image_token_id": 794,
    }
    absent = ("general.", "qwen35moe.attention.recurrent", "qwen35moe.full_attention", "tokenizer.chat_template")
    metadata = {key: value for key, value in read_gguf(ODD).metadata.items() if not key.startswith(absent)}
    metadata["tokenizer.ggml.token_type"] = [min(kind, 4) for kind in metadata["tokenizer.ggml.token_type"]]
    metadata |= {f"qwen35moe.{key}": value for key, value in own.items()}
    return random_models.write(folder / f"sha256-{'0123abcd' * 8}", "qwen35moe", metadata, tensors)


def test_an_ollama_blob_loads_with_its_vision_tower_and_is_listed(tmp_path):
    blob = ollama_blob(tmp_path)
    np.testing.assert_allclose(logits(blob, PICTURE, dtype="float32"), logits(ODD, PICTURE, dtype="float32"), atol=1e-4)
    assert (load(blob).name, load(blob).notes) == ("qwen35moe (0123abcd)", ())
    assert [found.name for found in in_folder(tmp_path)] == ["qwen35moe (0123abcd)"]


@pytest.mark.parametrize("name", ["blk.0.ffn_up.scale", "blk.0.ffn_up.weight.scale", "blk.5.attn_q.weight"])
def test_a_tensor_that_would_go_unused_refuses_the_file(tmp_path, name):
    with pytest.raises(LoadError, match=r"holds the tensor .*which Mull does not know how to apply"):
        load(rewrite(Q8_0, tmp_path / "a.gguf", extra=[(name, np.ones(1, np.float32))]))


def test_an_mmproj_is_held_to_the_same_rule(tmp_path):
    mmproj = rewrite(MMPROJ, tmp_path / "a.gguf", extra=[("v.deepstack.0.fc1.weight", np.ones(1, np.float32))])
    with pytest.raises(LoadError, match=r"holds the tensor v\.deepstack"):
        load(Q8_0, mmproj=mmproj)


def test_a_type_that_cannot_be_read_is_named(tmp_path):
    data, entry = Q8_0.read_bytes(), b"blk.0.ffn_up.weight"
    at = data.index(entry) + len(entry) + 4 + 2 * 8  # past the number of dimensions, and two of them
    (tmp_path / "a.gguf").write_bytes(data[:at] + bytes([Kind.I8]) + data[at + 1 :])
    with pytest.raises(LoadError, match=r"up_proj\.weight has the type I8"):
        load(tmp_path / "a.gguf")


def test_the_keys_of_the_published_configs_are_known(folder):
    published = {
        "attn_output_gate": True,
        "mamba_ssm_dtype": "float32",
        "mlp_only_layers": [],
        "output_gate_type": "swish",
    }
    text_setting(**published, mtp_use_dedicated_embeddings=False, partial_rotary_factor=0.25)(folder)
    assert np.array_equal(logits(folder), logits(TOY / "model"))
    text_setting(hidden_act="gelu")(folder)
    assert load(folder).runtime == "transformers"


@pytest.mark.parametrize("setting", [{"attn_output_gate": False}, {"output_gate_type": "sigmoid"}])
def test_a_setting_that_transformers_would_ignore_too_refuses_the_model(folder, setting):
    text_setting(**setting)(folder)
    with pytest.raises(LoadError, match=f"sets {next(iter(setting))} to"):
        load(folder)


def test_an_mlx_form_that_mull_cannot_read_is_named(folder):
    edit(folder / "config.json", lambda config: config | {"quantization": {"bits": 4, "mode": "nvfp4"}})
    with pytest.raises(LoadError, match="stored in MLX NVFP4"):
        load(folder)


@pytest.mark.parametrize(
    ("thinking", "parts", "row"),
    [
        (True, ["Hello"], (1.0, 0.95, 1.5)),
        (True, [PICTURE], (0.6, 0.95, 0)),
        (False, ["Hello"], (1.0, 1.0, 2.0)),
        (False, [PICTURE], (0.7, 0.8, 1.5)),
    ],
)
def test_the_small_sizes_are_sampled_as_their_card_says(loaded, thinking, parts, row):
    config = qwen3_5.read_gguf(read_gguf(Q8_0), None).text
    assert qwen3_5.sampling(config.model_copy(update={"num_hidden_layers": 40, "hidden_size": 2048})) == QWEN
    small = qwen3_5.sampling(config.model_copy(update={"num_hidden_layers": 24, "hidden_size": 2048}))
    own = replace(loaded, sampling=small.under(Sampling(min_p=0.1)))
    request = asking(
        *parts, sampling=Sampling(), thinking=Thinking(enable_thinking=thinking), stopping=Stopping(max_tokens=1)
    )
    with closing(LocalEngine(own, ModelSettings())) as engine:
        used = engine.stream(request).result().finished.sampling
    assert (used.temperature, used.top_p, used.presence_penalty, used.top_k, used.min_p) == (*row, 20, 0.1)


@pytest.mark.parametrize(
    ("settings", "written"),
    [
        ({}, "False xhigh"),
        ({"thinking": Thinking(reasoning_budget_tokens=256)}, "False low"),
        ({"thinking": Thinking(reasoning_budget_tokens=2048)}, "False medium"),
        ({"thinking": Thinking(reasoning_budget_tokens=-1)}, "False xhigh"),
        ({"template_variables": {"preserve_thinking": True, "reasoning_effort": "low"}}, "True low"),
    ],
)
def test_a_newer_template_drops_old_thoughts_and_is_told_the_budget(loaded, settings, written):
    template = Template("{{ preserve_thinking | default(true) }} {{ reasoning_effort | default('xhigh') }}")
    request = Request([Message("user", "Hello")], **settings)
    assert replace(loaded.prompts, template=template).build(request, 100).text == written
