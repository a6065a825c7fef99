"""Write a GGUF with a Qwen3.5's shapes and random weights, for timing: python -m benchmarks.shaped 9B FILE

Its types are mixed as in Q4_K_M. The demo model gives the template and the first tokens.
"""

import argparse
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


def _layer(size: Size, number: int) -> Tensors:
    """llama.cpp gives some matrices six bits in the first and last eighth of the layers, and in every third between."""
    eighth = size.layers // 8
    finer = Kind.Q6_K if not eighth <= number < 7 * eighth or (number - eighth) % 3 == 2 else Kind.Q4_K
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


def _tokenizer() -> dict[str, Any]:
    demo = gguf.GGUFReader(ASSETS / "demo" / "toy-Q8_0.gguf")
    found = {key: field.contents() for key, field in demo.fields.items() if key.startswith("tokenizer.")}
    tokens, types = found["tokenizer.ggml.tokens"], found["tokenizer.ggml.token_type"]
    fillers = [f"~{number}" for number in range(VOCABULARY - len(tokens))]
    tokens += fillers
    types += [int(gguf.TokenType.NORMAL)] * len(fillers)
    return found


def _random(name: str, kind: Kind, shape: tuple[int, ...], blocks: np.ndarray) -> np.ndarray:
    """Small norms keep the activations in range, though the blocks' numbers are large."""
    rng = np.random.default_rng(list(name.encode()))
    if kind == Kind.F32:
        values = rng.normal(scale=0.01, size=shape).astype(np.float32)
        return -np.abs(values) if name.endswith("ssm_a") else values
    return blocks[rng.integers(len(blocks), size=(*shape[:-1], shape[-1] // 256))].reshape(*shape[:-1], -1)


def write(size: Size, path: Path) -> None:
    architecture = "qwen35moe" if size.experts else "qwen35"
    writer = gguf.GGUFWriter(path, architecture)
    metadata = {f"{architecture}.{key}": value for key, value in _settings(size).items()} | _tokenizer()
    for key, value in metadata.items():
        is_count = type(value) is int  # which llama.cpp wants unsigned
        writer.add_key_value(key, value, gguf.GGUFValueType.UINT32 if is_count else gguf.GGUFValueType.get_type(value))
    tensors = _tensors(size)
    for name, (kind, shape) in tensors.items():
        stored_shape = gguf.quant_shape_to_byte_shape(shape, kind)
        writer.add_tensor_info(name, stored_shape, np.dtype(np.uint8), int(np.prod(stored_shape)), kind)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    blocks = {kind: random_matrix(kind, 256, 256).read(0, 256) for kind in (Kind.Q4_K, Kind.Q6_K, Kind.F32)}
    for name, (kind, shape) in tensors.items():
        writer.write_tensor_data(_random(name, kind, shape, blocks[kind]))
    writer.close()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("size", choices=SIZES)
    parser.add_argument("file", type=Path)
    options = parser.parse_args()
    write(SIZES[options.size], options.file)
