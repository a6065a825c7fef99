"""Run as a script, under the real `spaces` package's emulation of a GPU. Prints where a model's tensors lie.

The emulation lasts until the server starts, and refuses to mix devices as a GPU does. So a reply is stepped in it too.
"""

import gc
import json
import sys

import spaces  # noqa: F401 (before PyTorch)
import torch

import core
from core.engine.base import ZeroGpu
from core.engine.zero_gpu import ZeroGpuEngine
from core.models.loading import load_model
from core.system.settings import ModelSettings
from tests.support.toy import MEDIA, asking


def on_the_cpu(model):
    """The kinds of the objects in a model that hold a tensor which would stay behind."""
    found, seen, pending = set(), set(), [(model, "")]
    while pending:
        item, holder = pending.pop()
        if isinstance(item, torch.Tensor):
            found |= {holder} if item.numel() and item.device.type != "cuda" else set()
        elif id(item) not in seen and not isinstance(item, type | type(sys)):
            seen.add(id(item))
            holder = type(item).__name__ if type(item).__module__.startswith("core.") else holder
            parts = [cell.cell_contents for cell in item.__closure__ or ()] if hasattr(item, "__closure__") else None
            pending += [(part, holder) for part in (gc.get_referents(item) if parts is None else parts)]
    return sorted(found)


def answer(loaded):
    engine = ZeroGpuEngine(loaded, ZeroGpu(lambda steps: steps, 3600))
    question = [MEDIA / "red-top.png", "Describe the picture."] if engine.info.sees else ["Hello"]
    request = asking(
        *question,
        thinking=core.Thinking(enable_thinking=False),
        stopping=core.Stopping(max_tokens=2),
        detail=core.Detail(picture_tokens=16),
        speed=core.Speed(cache_prompt=False),
    )
    *_, ((events, error),) = engine._steps(request, engine._intake.prompt(request), 0)  # on this thread, as it must be
    return str(error or events[-1].usage.completion_tokens)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        loaded = load_model(name, ModelSettings(device="auto", dtype="float32"))
        print(json.dumps([loaded.device, on_the_cpu(loaded.model), answer(loaded)]))
