"""Give words their times. Some of the decoder's heads attend to just the sound of the token that is being written."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F

from core.models.whisper.model import LayerState

SMOOTHING = 7  # frames of a median filter


def first_frames(
    states: Sequence[LayerState], heads: Sequence[Sequence[int]], steps: Sequence[int], frames: int
) -> list[int]:
    """Returns the frame at which each of those steps of the decoder begins. A head is a layer's number and its own."""
    maps = []
    for layer, head in heads:
        queries = torch.stack([states[layer].queries[step][head] for step in steps]).float()
        keys = states[layer].sound_keys[:frames, head].float()
        maps.append((queries @ keys.T / queries.shape[1] ** 0.5).softmax(1))
    weights = torch.stack(maps)
    weights = (weights - weights.mean(1, keepdim=True)) / (weights.std(1, keepdim=True, correction=0) + 1e-9)
    smooth = F.pad(weights, (SMOOTHING // 2,) * 2, mode="replicate").unfold(2, SMOOTHING, 1).median(3).values
    return warped(-smooth.mean(0).double().numpy())


def warped(costs: np.ndarray) -> list[int]:
    """Dynamic time warping. Returns the column at which the cheapest path from corner to corner enters each row."""
    totals = np.empty_like(costs)
    totals[0] = costs[0].cumsum()
    for row in range(1, len(costs)):
        entering = np.minimum(totals[row - 1], np.append(np.inf, totals[row - 1, :-1]))
        along = costs[row].cumsum()
        totals[row] = along + np.minimum.accumulate(entering - along + costs[row])
    starts = [0] * len(costs)
    row, column = len(costs) - 1, costs.shape[1] - 1
    while row:
        starts[row] = column
        steps = [(row - 1, column - 1), (row - 1, column), (row, column - 1)]
        row, column = min((step for step in steps if step[1] >= 0), key=totals.__getitem__)
    return starts
