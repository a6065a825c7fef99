"""Gemma 4: Gemma 3's sliding layers, with wider heads in the others, and by its size more.

The small sizes give each layer an embedding of its own, and their later layers read the earlier ones' keys and values.
The large ones use keys as values, and one has experts beside its MLP. The unified one sees without a tower.
"""

from core.models.families.gemma4.decoder import forward, side_input
from core.models.families.gemma4.files import read_folder, read_gguf
from core.models.families.gemma4.vision import Gemma4Processor, tower
from core.models.family import Family, Vision
from core.request.groups import Sampling
from core.sampling.defaults import NEUTRAL, Defaults

_SAMPLING = Sampling(temperature=1, top_k=64, top_p=0.95).over(NEUTRAL)

FAMILY = Family(
    name="Gemma 4",
    model_types=("gemma4", "gemma4_text", "gemma4_unified", "gemma4_unified_text"),
    architectures=("gemma4",),
    read_folder=read_folder,
    read_gguf=read_gguf,
    forward=forward,
    end_tokens=("<turn|>", "<|tool_response>"),
    sampling=lambda config: Defaults(thinking=_SAMPLING, plain=_SAMPLING),
    vision=Vision(("gemma4v", "gemma4uv"), Gemma4Processor, tower),
    side_input=side_input,
    overflows_float16=True,
)
