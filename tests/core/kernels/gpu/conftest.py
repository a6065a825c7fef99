"""These tests run on a GPU if there is one, and otherwise in Triton's interpreter."""

import pytest
import torch

from tests.support.operations import DEVICE, ON_GPU


@pytest.fixture(scope="session")
def kernels():
    pytest.importorskip("triton")
    from core.kernels.gpu.backend import TritonBackend

    return TritonBackend(DEVICE)


@pytest.fixture
def large_tiles(kernels, monkeypatch):
    """The interpreter runs one program after another, so a whole model needs few programs with large tiles."""
    if ON_GPU:
        return
    few = {"TOKENS": 4, "ROWS": 1024, "DEPTH": 256, "PREFETCH": 0}
    sizes = {
        "tiles_for_few": lambda tokens, floats: few | {"TOKENS": min(tokens, 4), "DEPTH": 256 if floats else 8},
        "tiles_for_many": lambda tokens: {"TOKENS": 128, "ROWS": 1024, "COLUMNS": 256},
        "WANTED_PROGRAMS": 1,
        "SMALL_STEP_ROWS": 128,
        "ATTENTION_KEYS": 128,
        "DELTA_COLUMNS": 64,
    }
    for name, value in sizes.items():
        monkeypatch.setattr(f"core.kernels.gpu.tuning.{name}", value)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
