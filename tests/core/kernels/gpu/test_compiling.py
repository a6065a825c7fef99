"""The interpreter allows what a compiler refuses, so every kernel is also compiled for GPUs that are absent."""

import json

import pytest

from tests.support.commands import python

pytestmark = pytest.mark.triton
# KiB that a program may have
SHARED_MEMORY = {"sm_75": 64, "sm_80": 163, "sm_86": 99, "sm_89": 99, "sm_90": 227, "sm_120": 99, "gfx1100": 64}
KERNELS = {"look_up", "times_few", "_round", "_prepare_heads", "_attend", "_join_and_gate", "_best_of_groups"}
KERNELS |= {"_convolve", "_recur", "_rms_norm"}
FOR_TENSOR_CORES = {"times_many", "_narrow"}


@pytest.mark.parametrize("target", SHARED_MEMORY)
def test_every_kernel_compiles_and_fits_in_shared_memory(target):
    pytest.importorskip("triton")
    compiled = json.loads(python("-m", "tests.support.gpu_compiler", target, TRITON_INTERPRET="0"))
    assert {name for name, _ in compiled} == (KERNELS if target == "sm_75" else KERNELS | FOR_TENSOR_CORES)
    assert [(name, shared) for name, shared in compiled if shared > 1024 * SHARED_MEMORY[target]] == []
