"""Find the likeliest tokens without reading all of the output head.

A 4-bit sketch of the head bounds each tile's logits from above. Tiles are then multiplied exactly, the highest bound
first, until no other can hold one of the best. So the logits that come out are the head's own, to the bit.

A weight is rounded to the sketch after a random dither, which is then taken off again. That makes its error uniform and
independent of all else, whatever the model and the text. A logit's error is a sum of those, and passes `DEVIATIONS`
standard deviations with a chance below 1 in 10**12.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
from gguf import GGMLQuantizationType as Kind
from numba import float32

from core.kernels.backend import Candidates, Program
from core.kernels.cpu.jit import dense, kernel, routine, share
from core.kernels.cpu.pointwise import highest
from core.kernels.cpu.tiles import STEP_WORDS, Tile, quantize
from core.kernels.cpu.vectors import FLOATS, Emitter, Value, filled
from core.kernels.layout import BLOCK, LANES, Tiles
from core.weights.forms import Form
from core.weights.stored import Stored

DEVIATIONS = 7.5
MIDDLE = 7.5  # of the codes
FIRST_TILES, PICKED_TILES = 128, 768  # that are multiplied exactly at first, and then at a time
MAX_SHARE = 0.5  # of the tiles. If so many have not settled it, the whole head is asked.
MAX_SAVED, RECOVERY = 3, 0.04  # the second is regained with each step of rest
CENTRE, SQUARES = 1, 2  # the words of an input's block, after its step
_RAW_CODES = Form(4, BLOCK, offsets=True)  # for which no processor's `dot` takes anything off


@cache
def dither(columns: int) -> np.ndarray:
    """What is added to a column's weights, in steps, before they are rounded."""
    return np.random.default_rng(0).uniform(MIDDLE - 0.5, MIDDLE + 0.5, columns).astype(np.float32)


def sketch_of(head: Stored) -> Tiles:
    """In the blocks of Q4_0."""

    def read(start: int, stop: int) -> np.ndarray:
        weights = head.floats(start, stop).reshape(-1, BLOCK)
        scales = np.nextafter((np.abs(weights).max(1, keepdims=True) / MIDDLE).astype(np.float16), np.float16(np.inf))
        weights /= scales.astype(np.float32)
        codes = np.rint(weights.reshape(stop - start, -1) + dither(head.columns)).astype(np.uint8).reshape(-1, BLOCK)
        blocks = np.hstack([scales.view(np.uint8), codes[:, : BLOCK // 2] | codes[:, BLOCK // 2 :] << 4])
        return blocks.reshape(stop - start, -1)

    return Tiles.of([Stored(head.rows, head.columns, Kind.Q4_0, read, lambda _, make: head.kept("sketch", make))])


@kernel
def prepare(thread: int, threads: int, x: np.ndarray, added: np.ndarray, codes: np.ndarray, words: np.ndarray) -> None:
    """Rounds the input as a matmul does."""
    for t in range(*share(len(x), thread, threads)):
        quantize(0, x[t], x.shape[1] // BLOCK, codes[t], words[t])
        rounded = codes[t].view(np.int8)
        for block in range(x.shape[1] // BLOCK):
            own = words[t, block * STEP_WORDS :]
            centre = squares = float32(0)
            for i in range(block * BLOCK, (block + 1) * BLOCK):
                centre += float32(rounded[i]) * added[i]
                squares += float32(rounded[i]) * float32(rounded[i])
            own[CENTRE], own[SQUARES] = -centre * own[0], squares * own[0] * own[0]


@routine
def _bound(e: Emitter, address: Value, blocks: Value, codes: Value, words: Value, tokens: Value, out: Value) -> None:
    """For each token, an upper bound on each of the tile's 16 logits."""
    b = e.ir
    tile = Tile(e, Form(4, BLOCK), None, address, blocks)
    for batch in e.batches(tokens, (4, 2, 1)):
        sums, variances = e.accumulators(len(batch)), e.accumulators(len(batch))
        with tile.each_block() as block:
            places = [e.at(block.index, t, blocks) for t in batch]
            own_words = [e.at(words, place, 4 * STEP_WORDS) for place in places]
            dots = e.dot(block.quad, _RAW_CODES, [e.at(codes, place, BLOCK) for place in places], own_words)
            scale = block.factor(0)
            for dot, own, total, variance in zip(dots, own_words, sums, variances, strict=True):
                centred = e.fma(b.sitofp(dot, FLOATS), e.splat(FLOATS, own), e.splat(FLOATS, own, 4 * CENTRE))
                e.accumulate(total, scale, centred)
                e.accumulate(variance, b.fmul(scale, scale), e.splat(FLOATS, own, 4 * SQUARES))
        for t, total, variance in zip(batch, sums, variances, strict=True):
            margin = filled(FLOATS, float(np.float32(DEVIATIONS / math.sqrt(12))))
            e.store(e.fma(e.root(b.load(variance)), margin, b.load(total)), e.at(out, t, 4 * LANES))


@kernel
def peaks(thread: int, threads: int, tiles: np.ndarray, codes: np.ndarray, words: np.ndarray, out: np.ndarray) -> None:
    """`out` is [tokens, tiles]. A token may come as several terms, one after the other."""
    terms = len(codes) // len(out)
    bounds = np.empty((len(codes), LANES), np.float32)
    for tile in range(*share(len(tiles), thread, threads)):
        _bound(tiles[tile], words.shape[1] // STEP_WORDS, codes, words, len(codes), bounds)
        for t in range(len(out)):
            total = dense(bounds[t * terms])
            for term in range(1, terms):
                for lane in range(LANES):
                    total[lane] += bounds[t * terms + term, lane]
            out[t, tile] = highest(total, -1e30)


@dataclass
class ScreenedHead:
    """Where many tokens are about as likely, the whole head is quicker. Screening then rests for a while."""

    rows: int
    sketch_share: float  # of the head's bytes
    peaks: Program  # gives each tile's bound
    exact: Program  # gives the `picked` tiles' products, and their logits
    picked: np.ndarray
    _saved: float = 0  # lately, in readings of the whole head

    def __call__(self, hidden: np.ndarray, wanted: Sequence[tuple[int, np.ndarray]]) -> list[Candidates | None]:
        if self._saved < 0:
            self._saved += RECOVERY
            return [None] * len(hidden)
        (bounds,) = self.peaks(hidden)
        found = [self._candidates(x[None], row, *own) for x, row, own in zip(hidden, bounds, wanted, strict=True)]
        read = self.sketch_share + np.isneginf(bounds).mean(1).sum() + (not all(found))
        self._saved = min(self._saved + 1 - read, MAX_SAVED)
        return found

    def _candidates(self, x: np.ndarray, bounds: np.ndarray, count: int, named: np.ndarray) -> Candidates | None:
        """`products` are the logits before a family's cap on them, which keeps their order."""
        bounds[named // LANES] = np.inf
        ids, products, logits = (np.empty(0, kind) for kind in map(np.dtype, ("int64", "float32", "float32")))
        tiles = _highest(bounds, min(max(FIRST_TILES, count) + len(named), PICKED_TILES))
        while len(tiles):
            bounds[tiles] = -np.inf
            places = np.arange(len(tiles)) * PICKED_TILES // len(tiles)  # spread out, since threads share the places
            self.picked[:] = -1
            self.picked[places] = tiles
            new_ids = (LANES * tiles[:, None] + np.arange(LANES)).ravel()
            new = [new_ids, *(y.reshape(-1, LANES)[places].ravel() for y in self.exact(x))]
            is_token = new_ids < self.rows
            ids, products, logits = (
                np.append(old, part[is_token]) for old, part in zip([ids, products, logits], new, strict=True)
            )
            if not np.isfinite(logits).all():
                return None
            last = _highest(products, count)[0]
            least, floor = products[last], logits[last]
            kept = (products >= least) | np.isin(ids, named, kind="table")
            ids, products, logits = ids[kept], products[kept], logits[kept]
            tiles = np.flatnonzero(~(bounds <= least))
            if len(tiles) and np.isneginf(bounds).mean() > MAX_SHARE:
                return None
            tiles = tiles[_highest(bounds[tiles], PICKED_TILES)]
        return Candidates(ids, logits, floor)


def _highest(values: np.ndarray, count: int) -> np.ndarray:
    """Their places, with that of the lowest of them first."""
    count = min(count, len(values))
    return np.argpartition(values, -count)[-count:] if count else np.empty(0, np.int64)
