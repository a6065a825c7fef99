"""Tell, before a download, whether the model could run here."""

import torch

from core.models.locate import Expected
from core.models.native.backends import backend_for, plan_for
from core.models.native.packing import packed
from core.models.placement import place, transformers_dtype
from core.request.errors import LoadError
from core.request.progress import gigabytes
from core.system.settings import ModelSettings

MUCH_WIDER = 1.25  # times the file's size


def shortage(expected: Expected, settings: ModelSettings) -> str | None:
    """Why the model would not fit in memory, even in place of the one that runs. None if it would."""

    tensors = packed(expected.tensors, settings.pack)

    def bytes_on(device: torch.device) -> int:
        if expected.native:
            return sum(map(backend_for(device, settings).bytes_for, tensors.values()))
        return transformers_dtype(device, settings.dtype).itemsize * sum(tensor.size for tensor in tensors.values())

    try:
        if expected.native:
            plan_for(expected.name, tensors, settings, replacing=True)
        else:
            place(expected.name, settings.device, bytes_on, replacing=True)
    except LoadError as error:
        on_disk = sum(tensor.nbytes for tensor in expected.tensors.values())
        if bytes_on(torch.device("cpu")) < MUCH_WIDER * on_disk:
            return str(error)
        width = "at least 4.5 bits in memory" if expected.native else "16 or 32 bits in transformers"
        return f"{error} Its files have only {gigabytes(on_disk)}, but each weight takes {width}."
    return None
