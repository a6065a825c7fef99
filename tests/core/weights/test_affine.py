import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from core.weights.affine import BITS, pack, unpack

pytestmark = pytest.mark.unit


@given(bits=st.sampled_from(BITS), seed=st.integers(0, 99))
def test_codes_lie_end_to_end_with_the_lowest_bit_first(bits, seed):
    codes = np.random.default_rng(seed).integers(0, 1 << bits, (2, 32), np.uint8)
    packed = pack(codes, bits)
    assert int.from_bytes(packed[1], "little") == sum(int(code) << bits * at for at, code in enumerate(codes[1]))
    assert np.array_equal(unpack(packed, bits), codes)
