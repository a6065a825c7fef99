"""Make the right kind of engine for a model's name.

The kernels are imported only in here, once loading begins, so that the page need not wait for them.
"""

import time
from collections.abc import Callable

from core.engine.base import Engine, ZeroGpu
from core.models.devices import release_memory
from core.request.progress import Progress, Report
from core.system.settings import ModelSettings
from core.weights.names import without_link

WAIT_SECONDS = 0.1  # between looks at the replies that a switch waits for


def is_server(name: str) -> bool:
    """Whether the name is the URL of another server. A link to a model's page on the hub is none."""
    return name.lower().startswith(("http://", "https://")) and without_link(name) == name


def start_remote(url: str, settings: ModelSettings, report: Report, on_change: Callable[[], None]) -> Engine:
    """`on_change` is called when that server has gone over to another model."""
    from core.engine.remote.engine import RemoteEngine

    report(Progress("Asking the model's server what it runs"))
    return RemoteEngine(url, settings, on_change)


def start_local(
    name: str, settings: ModelSettings, report: Report, zero_gpu: ZeroGpu | None, make_room: Callable[[], None] | None
) -> Engine:
    """`make_room` is called if the model does not fit in memory beside the one that runs."""
    from core.engine.local import LocalEngine
    from core.engine.zero_gpu import ZeroGpuEngine
    from core.models.loading import load_model

    if zero_gpu:  # its GPU is absent while the model loads, and each call would compile the kernels anew
        settings = settings.model_copy(update={"gpu_kernels": "pytorch"})
    loaded = load_model(name, settings, report, make_room)
    report(Progress("Warming up"))
    if zero_gpu:
        return ZeroGpuEngine(loaded, zero_gpu)
    release_memory()  # what loading needed only for a while
    return LocalEngine(loaded, settings)


def wait_for_replies(engine: Engine | None, report: Report) -> None:
    """Waits until the replies that a local engine has under way have ended."""
    from core.engine.local import LocalEngine

    under_way = engine.under_way if isinstance(engine, LocalEngine) else []
    while not all(stream.done for stream in under_way):
        report(Progress("Waiting for the replies under way, since both models do not fit in memory"))
        time.sleep(WAIT_SECONDS)
