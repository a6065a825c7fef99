"""The kernels for other processors, each in a process of its own. They are compiled anew."""

import os

import pytest
from llvmlite import binding

from core.kernels.cpu.processor import INSTRUCTION_SET
from tests.support.commands import KERNEL_TESTS, python

AVX2 = "+avx,+avx2,+fma,+f16c"
AVX512 = AVX2 + ",+avx512f,+avx512bw,+avx512dq,+avx512vl"
SETS = {
    "portable": "",
    "avx2": AVX2,
    "avx2-vnni": AVX2 + ",+avxvnni",
    "avx512": AVX512,
    "avx512-vnni": AVX512 + ",+avx512vnni",
}
OTHERS = [name for name in SETS if name != INSTRUCTION_SET]
ASSEMBLY = """
import numba
from core.kernels.cpu import processor, tiles
tiles.FORMS = [form for form in tiles.FORMS if form.group == 16 and (form.table or form.bits == 6)]
@numba.njit
def matmul(a, n):
    tiles.times_codes(n, a, a, n, a, a, n, a, n, a, n)
    tiles.times_shorts(a, n, a, a, a, a, a, n)
matmul.compile((numba.uint8[::1], numba.int64))
print(processor.INSTRUCTION_SET, *matmul.inspect_asm().values())
"""


def target(name):
    return {"NUMBA_CPU_NAME": "generic", "NUMBA_CPU_FEATURES": SETS[name]}


def runs_here(name):
    return all(binding.get_host_cpu_features().get(flag[1:]) for flag in SETS[name].split(",") if flag)


@pytest.fixture(autouse=True)
def on_x86():
    if not runs_here("avx2"):
        pytest.skip("needs an x86 processor with AVX2")


@pytest.mark.x86
@pytest.mark.parametrize("name", OTHERS)
def test_each_set_compiles_to_its_own_instructions(name):
    assembly = python("-c", ASSEMBLY, **target(name))
    assert assembly.split()[0] == name
    assert ("vpdpbusd" in assembly) == ("vpdpwssd" in assembly) == name.endswith("vnni")
    assert ("zmm" in assembly) == name.startswith("avx512")
    assert ("ymm" in assembly or "zmm" in assembly) == (name != "portable")


@pytest.mark.x86
@pytest.mark.parametrize("name", OTHERS)
def test_kernels_and_whole_replies(name):
    if runs_here(name):
        python("-m", "pytest", "-q", *KERNEL_TESTS, **target(name))
    else:
        cache = f"{os.environ['NUMBA_CACHE_DIR']}/emulated-{name}"
        python(
            "-m",
            "pytest",
            "-q",
            "-p",
            "tests.support.emulated_avx512",
            *KERNEL_TESTS,
            EMULATED_SET=name,
            NUMBA_CACHE_DIR=cache,
        )


@pytest.mark.process
def test_a_damaged_kernel_is_compiled_again(tmp_path):
    (tmp_path / "own.py").write_text("from core.kernels.cpu.jit import kernel\n@kernel\ndef twice(n): return 2 * n")
    code = "import logging, sys, own; logging.basicConfig(stream=sys.stdout); print(own.twice(21))"
    environment = {"NUMBA_CACHE_DIR": str(tmp_path / "kernels"), "PYTHONPATH": str(tmp_path)}
    assert python("-c", code, **environment) == "42\n"
    for path in tmp_path.rglob("*.nb[ci]"):
        path.write_bytes(path.read_bytes()[:40])
    assert python("-c", code, **environment).endswith("was damaged, so it is compiled again.\n42\n")
