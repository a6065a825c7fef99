"""Write a GGUF with a real model's shapes and random weights, for timing: python -m benchmarks.shaped 9B FILE

Its types are mixed as in Q4_K_M, or as gpt-oss is published. The demo model gives the template and the first tokens.
"""

import argparse
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Kind

from core.kernels.check import random_matrix
from core.system.paths import ASSETS

VOCABULARY = 248_320
HEAD_SIZE = 256
DELTA_KEY_HEADS = 16
DELTA_HEAD_SIZE = 128
EXPERTS = 256


class Size(NamedTuple):
    layers: int
    width: int
    inner: int  # of the MLP, or of an expert
    heads: int
    key_heads: int
    delta_heads: int
    tied: bool
    experts: bool = False


SIZES = {
    "0.8B": Size(24, 1024, 3584, 8, 2, 16, tied=True),
    "2B": Size(24, 2048, 6144, 8, 2, 16, tied=True),
    "4B": Size(32, 2560, 9216, 16, 4, 32, tied=True),
    "9B": Size(32, 4096, 12288, 16, 4, 32, tied=False),
    "35B-A3B": Size(40, 2048, 512, 16, 2, 32, tied=False, experts=True),
}
Tensors = dict[str, tuple[Kind, tuple[int, ...]]]


class Shapes(NamedTuple):
    architecture: str
    settings: dict[str, Any]
    tensors: Tensors


def _finer(number: int, layers: int) -> Kind:
    """llama.cpp gives some matrices six bits in the first and last eighth of the layers, and in every third between."""
    eighth = layers // 8
    return Kind.Q6_K if not eighth <= number < 7 * layers // 8 or (number - eighth) % 3 == 2 else Kind.Q4_K


def _layer(size: Size, number: int) -> Tensors:
    finer = _finer(number, size.layers)
    width = size.width
    values = size.delta_heads * DELTA_HEAD_SIZE
    channels = 2 * DELTA_KEY_HEADS * DELTA_HEAD_SIZE + values
    tensors: Tensors = {"attn_norm.weight": (Kind.F32, (width,)), "post_attention_norm.weight": (Kind.F32, (width,))}
    for suffix, stack in {"_exps": (EXPERTS,), "_shexp": ()}.items() if size.experts else [("", ())]:
        tensors |= {
            f"ffn_gate{suffix}.weight": (Kind.Q4_K, (*stack, size.inner, width)),
            f"ffn_up{suffix}.weight": (Kind.Q4_K, (*stack, size.inner, width)),
            f"ffn_down{suffix}.weight": (finer, (*stack, width, size.inner)),
        }
    if size.experts:
        tensors["ffn_gate_inp.weight"] = (Kind.F32, (EXPERTS, width))
        tensors["ffn_gate_inp_shexp.weight"] = (Kind.F32, (width,))
    if number % 4 == 3:
        return tensors | {
            "attn_q.weight": (Kind.Q4_K, (2 * size.heads * HEAD_SIZE, width)),
            "attn_k.weight": (Kind.Q4_K, (size.key_heads * HEAD_SIZE, width)),
            "attn_v.weight": (finer, (size.key_heads * HEAD_SIZE, width)),
            "attn_output.weight": (Kind.Q4_K, (width, size.heads * HEAD_SIZE)),
            "attn_q_norm.weight": (Kind.F32, (HEAD_SIZE,)),
            "attn_k_norm.weight": (Kind.F32, (HEAD_SIZE,)),
        }
    return tensors | {
        "attn_qkv.weight": (finer, (channels, width)),
        "attn_gate.weight": (Kind.Q4_K, (values, width)),
        "ssm_alpha.weight": (Kind.Q4_K, (size.delta_heads, width)),
        "ssm_beta.weight": (Kind.Q4_K, (size.delta_heads, width)),
        "ssm_out.weight": (Kind.Q4_K, (width, values)),
        "ssm_conv1d.weight": (Kind.F32, (channels, 4)),
        "ssm_a": (Kind.F32, (size.delta_heads,)),
        "ssm_dt.bias": (Kind.F32, (size.delta_heads,)),
        "ssm_norm.weight": (Kind.F32, (DELTA_HEAD_SIZE,)),
    }


def _tensors(size: Size) -> Tensors:
    table = (VOCABULARY, size.width)
    tensors: Tensors = {"output_norm.weight": (Kind.F32, (size.width,)), "token_embd.weight": (Kind.Q6_K, table)}
    if not size.tied:
        tensors |= {"token_embd.weight": (Kind.Q4_K, table), "output.weight": (Kind.Q6_K, table)}
    for number in range(size.layers):
        tensors |= {f"blk.{number}.{name}": tensor for name, tensor in _layer(size, number).items()}
    return tensors


def _settings(size: Size) -> dict[str, Any]:
    settings = {
        "block_count": size.layers,
        "context_length": 262144,
        "embedding_length": size.width,
        "attention.head_count": size.heads,
        "attention.head_count_kv": size.key_heads,
        "attention.key_length": HEAD_SIZE,
        "attention.value_length": HEAD_SIZE,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "rope.dimension_count": 64,
        "rope.dimension_sections": [11, 11, 10, 0],
        "rope.freq_base": 1e7,
        "ssm.conv_kernel": 4,
        "ssm.state_size": DELTA_HEAD_SIZE,
        "ssm.group_count": DELTA_KEY_HEADS,
        "ssm.time_step_rank": size.delta_heads,
        "ssm.inner_size": size.delta_heads * DELTA_HEAD_SIZE,
    }
    if not size.experts:
        return settings | {"feed_forward_length": size.inner}
    widths = dict.fromkeys(("expert_feed_forward_length", "expert_shared_feed_forward_length"), size.inner)
    return settings | widths | {"expert_count": EXPERTS, "expert_used_count": 8}


def qwen(size: Size, layers: int | None) -> Shapes:
    size = size._replace(layers=layers or size.layers)
    return Shapes("qwen35moe" if size.experts else "qwen35", _settings(size), _tensors(size))


def gemma_4_e2b(layers: int | None) -> Shapes:
    """Four layers in seven read the keys and values of earlier ones."""
    layers = layers or 35
    width, own, first_shared = 1536, 256, max(layers * 3 // 7, 5)
    slides = [number % 5 < 4 for number in range(layers)]
    inner = [6144 if number < first_shared else 12288 for number in range(layers)]
    settings = {
        "block_count": layers,
        "context_length": 131072,
        "embedding_length": width,
        "embedding_length_per_layer_input": own,
        "feed_forward_length": inner,
        "final_logit_softcapping": 30.0,
        "attention.head_count": 8,
        "attention.head_count_kv": 1,
        "attention.layer_norm_rms_epsilon": 1e-6,
        "attention.sliding_window": 512,
        "attention.sliding_window_pattern": slides,
        "attention.shared_kv_layers": layers - first_shared,
        "rope.freq_base": 1e6,
        "rope.freq_base_swa": 1e4,
    }
    for key in ("attention.key_length", "attention.value_length", "rope.dimension_count"):
        settings |= {key: 512, f"{key}_swa": 256}
    tensors: Tensors = {
        "token_embd": (Kind.Q6_K, (262_144, width)),
        "per_layer_token_embd": (Kind.Q6_K, (262_144, layers * own)),
        "per_layer_model_proj": (Kind.F16, (layers * own, width)),
        "per_layer_proj_norm": (Kind.F32, (own,)),
        "output_norm": (Kind.F32, (width,)),
        "rope_freqs": (Kind.F32, (256,)),
    }
    for number in range(layers):
        head, finer = 256 if slides[number] else 512, _finer(number, layers)
        norms = ("attn_norm", "post_attention_norm", "ffn_norm", "post_ffw_norm", "post_norm")
        layer: Tensors = dict.fromkeys(norms, (Kind.F32, (width,)))
        layer |= {
            "attn_q": (Kind.Q4_K, (8 * head, width)),
            "attn_k": (Kind.Q4_K, (head, width)),
            "attn_v": (finer, (head, width)),
            "attn_output": (Kind.Q4_K, (width, 8 * head)),
            "attn_q_norm": (Kind.F32, (head,)),
            "attn_k_norm": (Kind.F32, (head,)),
            "ffn_gate": (Kind.Q4_K, (inner[number], width)),
            "ffn_up": (Kind.Q4_K, (inner[number], width)),
            "ffn_down": (finer, (width, inner[number])),
            "inp_gate": (Kind.Q4_K, (own, width)),
            "proj": (Kind.Q4_K, (width, own)),
            "layer_output_scale": (Kind.F32, (1,)),
        }
        tensors |= {f"blk.{number}.{name}": tensor for name, tensor in layer.items()}
    return Shapes("gemma4", settings, {f"{name}.weight": tensor for name, tensor in tensors.items()})


def gpt_oss_20b(layers: int | None) -> Shapes:
    width, experts = 2880, 32
    settings = {
        "block_count": layers or 24,
        "context_length": 131072,
        "expert_count": experts,
        "expert_used_count": 4,
        "attention.head_count": 64,
        "attention.head_count_kv": 8,
        "attention.key_length": 64,
        "attention.value_length": 64,
        "attention.layer_norm_rms_epsilon": 1e-5,
        "attention.sliding_window": 128,
        "rope.freq_base": 150000.0,
        "rope.scaling.type": "yarn",
        "rope.scaling.factor": 32.0,
        "rope.scaling.original_context_length": 4096,
    } | dict.fromkeys(("embedding_length", "feed_forward_length", "expert_feed_forward_length"), width)
    biased: Tensors = {
        "attn_q": (Kind.Q8_0, (4096, width)),
        "attn_k": (Kind.Q8_0, (512, width)),
        "attn_v": (Kind.Q8_0, (512, width)),
        "attn_output": (Kind.Q8_0, (width, 4096)),
        "ffn_gate_inp": (Kind.F32, (experts, width)),
    } | {f"ffn_{name}_exps": (Kind.MXFP4, (experts, width, width)) for name in ("gate", "up", "down")}
    layer: Tensors = {f"{name}.weight": (Kind.F32, (width,)) for name in ("attn_norm", "post_attention_norm")}
    layer["attn_sinks.weight"] = (Kind.F32, (64,))
    for name, (kind, shape) in biased.items():
        layer |= {f"{name}.weight": (kind, shape), f"{name}.bias": (Kind.F32, shape[:-1])}
    tensors: Tensors = {f"{name}.weight": (Kind.Q8_0, (201_088, width)) for name in ("token_embd", "output")}
    tensors["output_norm.weight"] = (Kind.F32, (width,))
    for number in range(layers or 24):
        tensors |= {f"blk.{number}.{name}": tensor for name, tensor in layer.items()}
    return Shapes("gpt-oss", settings, tensors)


MODELS: dict[str, Callable[[int | None], Shapes]] = {name: partial(qwen, size) for name, size in SIZES.items()}
MODELS |= {"gemma-4-E2B": gemma_4_e2b, "gpt-oss-20b": gpt_oss_20b}


def _tokenizer(size: int) -> dict[str, Any]:
    demo = gguf.GGUFReader(ASSETS / "demo" / "toy-Q8_0.gguf")
    found = {key: field.contents() for key, field in demo.fields.items() if key.startswith("tokenizer.")}
    tokens, types = found["tokenizer.ggml.tokens"], found["tokenizer.ggml.token_type"]
    fillers = [f"~{number}" for number in range(size - len(tokens))]
    found["tokenizer.chat_template"] = found["tokenizer.chat_template"].replace("is not sameas", "!=")  # for llama.cpp
    tokens += fillers
    types += [int(gguf.TokenType.NORMAL)] * len(fillers)
    return found


@cache
def _some_blocks(kind: Kind) -> np.ndarray:
    return random_matrix(kind, 256, gguf.GGML_QUANT_SIZES[kind][0]).read(0, 256)


def _random(name: str, kind: Kind, shape: tuple[int, ...]) -> np.ndarray:
    """Small norms keep the activations in range, though the blocks' numbers are large."""
    rng = np.random.default_rng(list(name.encode()))
    if name.endswith(("rope_freqs.weight", "layer_output_scale.weight")):
        return np.ones(shape, np.float32)
    if kind in (Kind.F32, Kind.F16):
        values = rng.normal(scale=0.01, size=shape).astype(np.float32 if kind == Kind.F32 else np.float16)
        return -np.abs(values) if name.endswith("ssm_a") else values
    size = gguf.GGML_QUANT_SIZES[kind][0]
    blocks = _some_blocks(kind)
    return blocks[rng.integers(256, size=(*shape[:-1], shape[-1] // size), dtype=np.uint8)].reshape(*shape[:-1], -1)


def write(shapes: Shapes, path: Path) -> None:
    architecture, settings, tensors = shapes
    writer = gguf.GGUFWriter(path, architecture)
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= _tokenizer(tensors["token_embd.weight"][1][0])
    for key, value in metadata.items():
        is_count = type(value) is int  # which llama.cpp wants unsigned
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    for name, (kind, shape) in tensors.items():
        stored_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, stored_shape, np.dtype(np.uint8), int(np.prod(stored_shape)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    for name, (kind, shape) in tensors.items():
        writer.write_tensor_data(_random(name, kind, shape))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", choices=MODELS)
    parser.add_argument("file", type=Path)
    parser.add_argument("--layers", type=int, help="fewer than the model has, for a smaller file")
    options = parser.parse_args()
    write(MODELS[options.model](options.layers), options.file)
