"""These tests run on a card if there is one, and otherwise in Triton's interpreter."""

import os

import pytest
import torch

ON_CARD = torch.cuda.is_available()
DEVICE = torch.device("cuda" if ON_CARD else "cpu")
needs_card = pytest.mark.skipif(not ON_CARD, reason="needs a GPU")
if not ON_CARD:
    os.environ["TRITON_INTERPRET"] = "1"  # before Triton is imported


@pytest.fixture(scope="session")
def kernels():
    pytest.importorskip("triton")
    from core.kernels.gpu.backend import TritonBackend

    return TritonBackend(DEVICE)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
