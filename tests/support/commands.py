"""Commands, run as a user runs them."""

import os
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

from typer.testing import CliRunner

from ui.cli.commands import commands

ROOT = Path(__file__).parents[2]
KERNEL_TESTS = (
    "tests/core/kernels/cpu/test_kernels.py",
    "tests/core/engine/test_answers.py::test_every_row_comes_out_right[mixed-True]",
)


def mull(*arguments, input=None, **environment):
    return CliRunner().invoke(commands, list(map(str, arguments)), input, env=environment, catch_exceptions=False)


def python(*arguments, **environment):
    result = subprocess.run([sys.executable, *arguments], env=os.environ | environment, capture_output=True, text=True)
    assert result.returncode == 0, (result.stdout + result.stderr)[-3000:]
    return result.stdout


def run_example(language, code, server):
    """A block of the manual, in Python or for the shell."""
    code = code.replace("http://127.0.0.1:7860", server)
    with chdir(ROOT):
        if language == "python":
            exec(code, {"__name__": "example"})
        else:
            subprocess.run(["bash", "-ec", code], check=True)
