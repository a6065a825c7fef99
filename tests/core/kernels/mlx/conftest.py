"""These tests run on Apple's GPU if there is one, and otherwise on `mlx[cpu]`."""

import pytest


@pytest.fixture
def mx():
    return pytest.importorskip("mlx.core")


@pytest.fixture
def kernels(mx):
    from core.kernels.mlx.backend import MlxBackend

    return MlxBackend()
