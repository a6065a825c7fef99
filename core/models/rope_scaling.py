"""How a config stretches its rotary embeddings over a longer context: linearly, as Llama 3 does, or by YaRN."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from core.kernels import ops

KINDS = ("default", "linear", "llama3", "yarn")


def stretched(settings: Mapping[str, Any]) -> dict[str, Any]:
    """The fields of `TextConfig` that the settings' `rope_type` decides."""
    kind = settings.get("rope_type", "default")
    if kind == "default":
        return {}
    frequencies = ops.frequencies(settings["rope_theta"], min(settings["rotary_dim"], 8192))
    context = settings["max_position_embeddings"]
    trained_on = settings.get("original_max_position_embeddings", context)
    factor = settings.get("factor") or context / trained_on
    found = {}
    kept = np.zeros(len(frequencies))  # how much of each frequency stays as it is; the rest is slowed by the factor
    if kind == "llama3":
        turns = trained_on * frequencies / (2 * math.pi)
        kept = np.interp(turns, [settings["low_freq_factor"], settings["high_freq_factor"]], [0, 1])
    elif kind == "yarn":
        kept = np.interp(range(len(frequencies)), _yarn_ramp(settings, trained_on), [1, 0])
        found["rope_magnitude"] = settings.get("attention_factor") or _yarn_magnitude(settings, factor)
        found["max_position_embeddings"] = max(context, int(trained_on * factor))
    own = np.array(settings.get("rope_factors") or 1)
    return found | {"rope_factors": (own / (kept + (1 - kept) / factor)).tolist()}


def _yarn_ramp(settings: Mapping[str, Any], trained_on: int) -> tuple[float, float]:
    """The numbers of the frequencies that turn `beta_fast` and `beta_slow` times within the original context."""
    size = settings["rotary_dim"]
    low, high = (
        size * math.log(trained_on / (2 * math.pi * turns), settings["rope_theta"]) / 2
        for turns in (settings.get("beta_fast") or 32, settings.get("beta_slow") or 1)
    )
    if settings.get("truncate", True):
        low, high = math.floor(low), math.ceil(high)
    low = max(low, 0)
    return low, max(min(high, size - 1), low + 0.001)


def _yarn_magnitude(settings: Mapping[str, Any], factor: float) -> float:
    growth = 0.1 * math.log(max(factor, 1))
    if settings.get("mscale") and settings.get("mscale_all_dim"):
        return float((1 + growth * settings["mscale"]) / (1 + growth * settings["mscale_all_dim"]))
    return 1 + growth
