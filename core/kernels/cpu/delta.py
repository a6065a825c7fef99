"""The gated delta rule, with the convolution before it and the gated norm after it.

A head's state lies in strips of 16 value columns, [strips, key size, 16]. Strips never meet, so one can stay in the
nearest cache while all the tokens pass.
"""

import numpy as np
from numba import float32, prange

from core.kernels.cpu.jit import helper, parallel
from core.kernels.cpu.routines import routine
from core.kernels.cpu.scalars import inverse_root, sigmoid
from core.kernels.cpu.vectors import FLOATS, LANES, Emitter, Value


@routine
def _sweep(
    e: Emitter, strip: Value, key_size: Value, tokens: Value, q: Value, k: Value, gates: Value, v: Value, stride: Value
) -> None:
    """Run the rule over one strip, replacing each value by its output. `k` has a spare row at its end.

    One pass over the strip writes a token, reads its output, and recalls what the next token's key finds.
    """
    ways = 2  # the same in both loops, so that a token gives the same bits wherever it stands in a chunk
    recalled = e.accumulators(ways)
    for run in e.batches(key_size, (ways,)):
        for way, i in enumerate(run):
            e.prefetch(e.at(strip, i, 64), 2048)
            e.accumulate(recalled[way], e.load(FLOATS, e.at(strip, i, 64)), e.splat(FLOATS, e.at(k, i, 4)))
    with e.loop(tokens) as t:
        decay, beta = (e.splat(FLOATS, e.at(gates, t, 8), offset) for offset in (0, 4))
        value = e.at(v, t, stride)
        correction = e.ir.fmul(beta, e.ir.fsub(e.load(FLOATS, value), e.ir.fmul(decay, e.total(recalled))))
        outputs, found = e.accumulators(ways), e.accumulators(ways)
        for run in e.batches(key_size, (ways,)):
            for way, i in enumerate(run):
                row, here = e.at(strip, i, 64), e.at(i, t, key_size)
                new = e.fma(e.splat(FLOATS, e.at(k, here, 4)), correction, e.ir.fmul(e.load(FLOATS, row), decay))
                e.store(new, row)
                e.accumulate(outputs[way], new, e.splat(FLOATS, e.at(q, here, 4)))
                e.accumulate(found[way], new, e.splat(FLOATS, e.at(k, e.ir.add(here, key_size), 4)))
        e.store(e.total(outputs), value)
        for source, target in zip(found, recalled, strict=True):
            e.ir.store(e.ir.load(source), target)


@helper
def _convolve(x: np.ndarray, first: int, conv: np.ndarray, window: np.ndarray, out: np.ndarray) -> None:
    """Causal convolution and SiLU of the channels from `first` on, into `out`. Moves their window along."""
    tokens = len(x)
    size = out.shape[1]
    past = len(window)
    for t in range(tokens):
        row = out[t]
        for i in range(size):
            row[i] = 0
        for tap in range(past + 1):
            source = window[t + tap, first:] if t + tap < past else x[t + tap - past, first:]
            weights = conv[tap, first:]
            for i in range(size):
                row[i] += weights[i] * source[i]
        for i in range(size):
            row[i] *= sigmoid(row[i])
    for tap in range(past):
        source = window[tokens + tap, first:] if tokens + tap < past else x[tokens + tap - past, first:]
        target = window[tap, first:]
        for i in range(size):
            target[i] = source[i]


@helper
def _unit_rows(rows: np.ndarray, length: float) -> None:
    for t in range(len(rows)):
        factor = inverse_root(rows[t], 1, 1e-6) * float32(length)
        for i in range(rows.shape[1]):
            rows[t, i] *= factor


@helper
def _gates(b: np.ndarray, a: np.ndarray, decay_rate: float, dt_bias: float) -> np.ndarray:
    """Each token's decay and beta, for one head."""
    gates = np.empty((len(a), 2), np.float32)
    for t in range(len(a)):
        step = a[t] + dt_bias
        gates[t, 0] = np.exp(decay_rate * (step if step > 20 else np.log1p(np.exp(step))))
        gates[t, 1] = sigmoid(b[t])
    return gates


@helper
def _gated_norm(row: np.ndarray, norm: np.ndarray, eps: float, z: np.ndarray, out: np.ndarray) -> None:
    factor = inverse_root(row, len(row), eps)
    for i in range(len(row)):
        out[i] = row[i] * factor * norm[i] * z[i] * sigmoid(z[i])


@parallel
def gated_delta(
    x: np.ndarray,
    conv: np.ndarray,
    decay_rate: np.ndarray,
    dt_bias: np.ndarray,
    norm: np.ndarray,
    key_head_of: np.ndarray,
    key_heads: int,
    eps: float,
    window: np.ndarray,
    matrix: np.ndarray,
    out: np.ndarray,
) -> None:
    tokens = len(x)
    channels = conv.shape[1]
    heads, key_size, size = matrix.shape
    qk = np.empty((2 * key_heads, tokens + 1, key_size), np.float32)
    for index in prange(2 * key_heads):
        _convolve(x, np.int64(index) * key_size, conv, window, qk[index])
        _unit_rows(qk[index, :tokens], 1 / np.sqrt(key_size) if index < key_heads else 1.0)
        for i in range(key_size):
            qk[index, tokens, i] = 0
    for index in prange(heads):
        head = np.int64(index)
        v = np.empty((tokens, size), np.float32)
        _convolve(x, 2 * key_heads * key_size + head * size, conv, window, v)
        b = channels + heads * size + head
        gates = _gates(x[:, b], x[:, b + heads], decay_rate[head], dt_bias[head])
        q = qk[key_head_of[head]]
        k = qk[key_heads + key_head_of[head]]
        for column in range(0, size, LANES):
            start = column * key_size
            _sweep(matrix[head, start // size, start % size :], key_size, tokens, q, k, gates, v[0, column:], 4 * size)
        for t in range(tokens):
            _gated_norm(v[t], norm, eps, x[t, channels + head * size :], out[t, head * size :])
