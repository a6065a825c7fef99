"""Run as a script: compiles every kernel for a card that is absent, at Qwen3.5's sizes. Prints what each needs."""

import json
import sys

import numpy as np
import torch
import triton
from gguf import GGMLQuantizationType as Kind
from triton.backends.compiler import GPUTarget

from core.kernels.backend import AttentionWeights, DeltaWeights, Norm
from core.kernels.batch import Batch
from core.kernels.gpu.backend import TritonBackend
from core.weights.random import random_matrix

WIDTH = 256


class AbsentCard:
    def __init__(self, name):
        nvidia = name.startswith("sm_")
        self._target = GPUTarget("cuda", int(name[3:]), 32) if nvidia else GPUTarget("hip", name, 32)

    def get_current_target(self):
        return self._target

    def get_current_device(self):
        return 0

    def get_current_stream(self, device):
        return 0


def compile_instead_of_running():
    """Returns the set that the compiled kernels will gather in."""
    compiled, run = set(), triton.JITFunction.run

    def only_compile(kernel, *arguments, warmup, **options):
        compiled.add(run(kernel, *arguments, warmup=True, **options))

    triton.JITFunction.run = only_compile
    return compiled


def launch_products(ops):
    for kind in (Kind.Q4_K, Kind.Q6_K, Kind.IQ4_XS, Kind.Q8_0, Kind.BF16):
        matrix = ops.matrix(random_matrix(kind, 32, WIDTH))
        matrix.lookup([1])
        for tokens in (1, 4, 30, 600):
            matrix(torch.empty(tokens, WIDTH))
    matrix = ops.matrix(random_matrix(Kind.Q4_K, 32, WIDTH))
    for tokens in (2, 200):
        matrix.by_experts(torch.empty(tokens, WIDTH), 2, torch.zeros(tokens, dtype=torch.int64))
        matrix(torch.empty(tokens, WIDTH), norm=Norm(torch.empty(WIDTH), 1e-6))
        matrix(torch.empty(tokens, 2 * WIDTH), swiglu=True)


def launch_mixers(ops):
    norm, one_each = Norm(torch.empty(WIDTH), 1e-6), torch.empty(32)
    projections = (lambda x: torch.empty(len(x), 40 * 256)), (lambda x: x[:, :WIDTH])
    attention = ops.attention_block(AttentionWeights(norm, *projections, torch.empty(2, 256), 16, 4, 256, True, True))
    rule = DeltaWeights(torch.empty(4, 8192), one_each, one_each, torch.empty(128), torch.arange(32), 16, 128, 1e-6)
    for tokens in (1, 1024):
        batch = Batch([tokens], torch.empty(tokens, 32), torch.empty(tokens, 32))
        attention(torch.empty(tokens, WIDTH), batch, [attention.new_state()])
        ops.gated_delta(torch.empty(tokens, 12352), rule, rule.new_state())


def compiled_for(name):
    triton.runtime.driver.set_active(AbsentCard(name))
    compiled = compile_instead_of_running()
    ops = TritonBackend(torch.device("cpu"))
    launch_products(ops)
    launch_mixers(ops)
    with np.errstate(invalid="ignore"):  # its result is whatever lay in memory
        ops.candidates(torch.empty(1, 248077))
    return compiled


if __name__ == "__main__":
    print(json.dumps([[kernel.name, kernel.metadata.shared] for kernel in compiled_for(sys.argv[1])]))
