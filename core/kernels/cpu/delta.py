"""The gated delta rule, with the convolution before it.

A head's state lies in strips of 16 value columns, [strips, key size, 16]. Strips never meet, so one can stay in the
nearest cache while all the tokens pass.
"""

import numpy as np
from numba import carray, float32

from core.kernels.cpu.jit import dense, helper, kernel, pointer, routine, share
from core.kernels.cpu.pointwise import copy_row, inverse_root, sigmoid
from core.kernels.cpu.vectors import FLOATS, LANES, Emitter, Value


@routine
def _sweep(
    e: Emitter, strip: Value, key_size: Value, tokens: Value, q: Value, k: Value, gates: Value, v: Value, stride: Value
) -> None:
    """Run the rule over one strip, replacing each value by its output. A row past `k` is read, to no effect.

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
def _convolve(x: np.ndarray, first: int, conv: np.ndarray, slot: np.ndarray, out: np.ndarray) -> None:
    """Causal convolution and SiLU of the channels from `first` on, into `out`. Keeps their latest inputs."""
    tokens = len(x)
    size = out.shape[1]
    past = len(conv) - 1
    recent = carray(pointer(slot[4]), (past, conv.shape[1]), np.float32)
    for t in range(tokens):
        row = out[t]
        for i in range(size):
            row[i] = 0
        for tap in range(past + 1):
            source = recent[t + tap, first:] if t + tap < past else dense(x[t + tap - past, first:])
            weights = conv[tap, first:]
            for i in range(size):
                row[i] += weights[i] * source[i]
        for i in range(size):
            row[i] *= sigmoid(row[i])
    for tap in range(past):
        source = recent[tokens + tap, first:] if tokens + tap < past else dense(x[tokens + tap - past, first:])
        target = recent[tap, first:]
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


@kernel
def queries_and_keys(
    thread: int, threads: int, x: np.ndarray, conv: np.ndarray, key_heads: int, slots: np.ndarray, scratch: np.ndarray
) -> None:
    """Fills `scratch` with [2 * key heads, tokens, key size]: the queries, and then the keys."""
    key_size = scratch.shape[1] // (2 * key_heads)
    qk = scratch.reshape((2 * key_heads, len(x), key_size))
    for slot in slots:
        rows = slice(slot[0], slot[0] + slot[1])
        for head in range(*share(2 * key_heads, thread, threads)):
            _convolve(x[rows], head * key_size, conv, slot, qk[head, rows])
            _unit_rows(qk[head, rows], 1 / np.sqrt(key_size) if head < key_heads else 1.0)


@kernel
def recur(
    thread: int,
    threads: int,
    x: np.ndarray,
    b: np.ndarray,
    a: np.ndarray,
    conv: np.ndarray,
    decay_rate: np.ndarray,
    dt_bias: np.ndarray,
    key_head_of: np.ndarray,
    key_heads: int,
    slots: np.ndarray,
    scratch: np.ndarray,
    out: np.ndarray,
) -> None:
    _, heads, size = out.shape
    channels = x.shape[1]
    key_size = scratch.shape[1] // (2 * key_heads)
    qk = scratch.reshape((2 * key_heads, len(x), key_size))
    for slot in slots:
        first, tokens = slot[0], slot[1]
        rows = slice(first, first + tokens)
        strips = carray(pointer(slot[5]), (heads, size // LANES, key_size * LANES), np.float32)
        source = carray(pointer(slot[7]), strips.shape, np.float32)
        v = np.empty((tokens, size), np.float32)
        for head in range(*share(heads, thread, threads)):
            _convolve(x[rows], channels - (heads - head) * size, conv, slot, v)
            gates = _gates(b[rows, head], a[rows, head], decay_rate[head], dt_bias[head])
            q, k = qk[key_head_of[head], first], qk[key_heads + key_head_of[head], first]
            for strip in range(size // LANES):
                if slot[7] != slot[5]:
                    copy_row(source[head, strip], strips[head, strip])
                _sweep(strips[head, strip], key_size, tokens, q, k, gates, v[0, strip * LANES :], 4 * size)
            for t in range(tokens):
                copy_row(v[t], dense(out[first + t, head]))
        trail = carray(pointer(slot[6]), (tokens if slot[6] else 0, channels + 2 * heads), np.float32)
        for t in range(*share(len(trail), thread, threads)):
            copy_row(dense(x[first + t]), trail[t])
            copy_row(dense(b[first + t]), trail[t, channels:])
            copy_row(dense(a[first + t]), trail[t, channels + heads :])
