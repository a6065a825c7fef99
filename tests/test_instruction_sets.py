"""The kernels for lesser processors, run on this one in a process of their own."""

import os
import subprocess
import sys

import pytest
from llvmlite import binding

from core.kernels.cpu.vectors import INSTRUCTION_SET

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
SETS = {"portable": "", "avx2": AVX2, "avx512": AVX512, "avx512-vnni": AVX512 + ",+avx512vnni"}


@pytest.mark.parametrize("name", [name for name in SETS if name != INSTRUCTION_SET])
def test_kernels_and_whole_replies(name):
    host = binding.get_host_cpu_features()
    if missing := [flag[1:] for flag in SETS[name].split(",") if flag and not host.get(flag[1:])]:
        pytest.skip(f"this processor lacks {missing[0]}")
    environment = os.environ | {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": SETS[name]}
    chosen = "from core.kernels.cpu.vectors import INSTRUCTION_SET; print(INSTRUCTION_SET)"
    assert subprocess.check_output([sys.executable, "-c", chosen], env=environment, text=True).strip() == name
    tests = ["tests/test_kernels.py", "tests/test_answers.py::test_every_row_comes_out_right[mixed-True]"]
    result = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", *tests], env=environment, capture_output=True, text=True
    )
    assert result.returncode == 0, result.stdout[-3000:]
