"""`mull` with no command."""

import contextlib
import os
import signal
import threading
import time
import webbrowser
from collections.abc import Callable, Iterator
from typing import Annotated, Any

import typer
from filelock import FileLock, Timeout

from core import VERSION
from core.engine.base import ZeroGpu
from core.engine.choice import with_context
from core.engine.manager import ModelManager, wait_for_quiet
from core.request.errors import LoadError, UnavailableError
from core.system.paths import home, scratch
from core.system.preferences import read_preferences
from core.system.settings import ModelSettings, ServerSettings
from ui.cli.terminal import console, load

# ZeroGPU is a Space's hardware, reached through Hugging Face's `spaces` package.

GPU_SECONDS = 60


def find_zero_gpu() -> ZeroGpu | None:
    """None anywhere else."""
    if os.environ.get("SPACES_ZERO_GPU", "").lower() not in ("1", "t", "true"):
        return None
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # its threads would not survive the fork
    import spaces  # before anything starts CUDA
    from gradio import Error

    def decorate(steps: Callable[..., Iterator[Any]]) -> Callable[..., Iterator[Any]]:
        on_gpu = spaces.GPU(duration=GPU_SECONDS)(steps)

        def explained(*arguments: Any) -> Iterator[Any]:
            try:
                yield from on_gpu(*arguments)
            except Error as error:
                raise UnavailableError(f"ZeroGPU gave no GPU: {error.message}") from error

        return explained

    return ZeroGpu(decorate, GPU_SECONDS)


PUBLIC_CONTEXT = 8192


def serve(
    model: ModelSettings,
    server: ServerSettings,
    version: Annotated[bool, typer.Option("--version", help="Print the version, and quit.")] = False,
) -> None:
    """Chat with Qwen3.5 about pictures and videos. With no command, serves the page and the API.

    Each flag can also be set in the environment, as MULL_MODEL, MULL_PORT and so on.
    """
    if version:
        return print(f"Mull {VERSION}")
    os.environ.setdefault("GRADIO_TEMP_DIR", str(scratch() / "uploads"))  # so that what is never sent is erased too
    zero_gpu = find_zero_gpu()
    from ui.server import check_server, serving

    check_server(server)
    if "context" not in model.model_fields_set:
        model = with_context(model, PUBLIC_CONTEXT if server.public else read_preferences().context)
    manager = ModelManager(model, zero_gpu)
    if zero_gpu:  # which takes the weights when the server starts
        manager.load_on_this_thread()
        if manager.status.error:
            raise LoadError(manager.status.error)
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that the cache is written then too
    with contextlib.suppress(KeyboardInterrupt), _telling_of_another(), serving(manager, server) as (address, page):
        console.print(f"Mull is at {address} and its API at {address}v1. Press Ctrl-C to quit.")
        if server.own_machine and not server.no_browser:
            threading.Thread(target=webbrowser.open, args=(address,), daemon=True).start()
        try:
            if not zero_gpu:
                _load(manager, fatal=bool(model.model) or not server.own_machine)
            if info := manager.status.model:  # unless another was chosen on the page meanwhile
                console.print(f"{info.name} is ready.")
            wait_for_quiet(manager)
            page.build()
            while True:
                time.sleep(3600)
        except KeyboardInterrupt:
            console.print("Stopping. Replies under way are saved as far as they came.")


def _load(manager: ModelManager, *, fatal: bool) -> None:
    try:
        load(manager)
    except LoadError as error:
        if fatal:
            raise
        console.print(str(error), style="red")  # the page says so too, and offers to try again


@contextlib.contextmanager
def _telling_of_another() -> Iterator[None]:
    with contextlib.ExitStack() as held:
        try:
            held.enter_context(FileLock(home() / "locks" / "serving", blocking=False))
        except Timeout:
            shared = "They share chats and settings; a reply streams only in the one that writes it."
            console.print(f"Another Mull is using {home()}. {shared}", style="yellow")
        except OSError:
            pass  # the store of chats says what is wrong with the folder
        yield
