"""The kernels on Arm processors, as QEMU emulates them. Numba compiles them there, which takes most of the time."""

import os
import platform
import shutil
import subprocess

import pytest

from tests.support.arm_machine import PROJECT, Machine
from tests.support.commands import KERNEL_TESTS

pytestmark = pytest.mark.arm

PROCESSORS = {"portable": "cortex-a72", "neon-sdot": "neoverse-n1", "neon-smmla": "max,pauth=off,sve=off"}
CHOSEN = "from core.kernels.cpu.processor import INSTRUCTION_SET; print(INSTRUCTION_SET)"


@pytest.fixture(scope="module")
def python(request):
    if platform.machine() != "x86_64" or not shutil.which("apt-get"):
        pytest.skip("needs Debian or Ubuntu on x86. On Arm, the other tests run these kernels themselves.")
    machine = Machine.fetched(request.config.cache.mkdir("arm"))

    def run(name, *arguments):
        environment = os.environ | {"NUMBA_CACHE_DIR": f"{os.environ['NUMBA_CACHE_DIR']}/{name}"}
        command = [*machine.python(PROCESSORS[name]), *arguments]
        result = subprocess.run(command, cwd=PROJECT, env=environment, capture_output=True, text=True)
        assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]
        return result.stdout

    return run


@pytest.mark.parametrize("name", PROCESSORS)
def test_each_processor_gets_the_best_instructions_that_it_has(python, name):
    assert python(name, "-c", CHOSEN) == f"{name}\n"


@pytest.mark.parametrize("name", ["neon-sdot", "neon-smmla"])
def test_kernels_and_whole_replies(python, name):
    python(name, "-m", "pytest", "-q", *KERNEL_TESTS)
