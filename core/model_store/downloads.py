"""Downloads that go on in the background. One that is cancelled keeps what it has, and resumes from there."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field

from core.request.errors import MullError, RequestError
from core.request.progress import Progress, Report, gigabytes
from core.system.settings import ModelSettings
from core.weights.names import HUB_NAME
from core.weights.unfinished import unfinished_downloads


class _Cancelled(BaseException):
    """It passes through whatever retries or explains failures."""


@dataclass
class Download:
    progress: Progress = field(default_factory=lambda: Progress("Starting"))
    error: str = ""
    warning: str = ""


def fetch(source: str, settings: ModelSettings, report: Report, warn: Callable[[str], object]) -> str:
    """Download a model, and give its name.

    One that cannot chat is refused, unless the settings have a use for it. One that is too large to run here is warned
    of first, and still fetched.
    """
    from core.models.chat_files import check_chats  # these import the kernels
    from core.models.locate import Expected, locate
    from core.models.planning import shortage

    def warn_if_oversized(expected: Expected) -> None:
        if reason := shortage(expected, settings):
            warn(reason)

    wanted = source in (settings.embedding_model, settings.rerank_model) or settings.template is not None
    return locate(source, report=report, before_download=warn_if_oversized, vet=None if wanted else check_chats).name


def paused() -> dict[str, Progress]:
    """Returns how far each unfinished download has come, by source. Those under way are among them."""
    found = {}
    for cache, download in unfinished_downloads():
        here = download.bytes_here(cache)
        found[download.source] = Progress(f"{gigabytes(here)} of {gigabytes(download.total)}", here / download.total)
    return found


def delete_paused(source: str) -> None:
    for cache, download in unfinished_downloads():
        if download.source == source:
            download.delete(cache)


class Downloads:
    def __init__(self, settings_for: Callable[[str], ModelSettings]) -> None:
        self._settings_for = settings_for
        self.open: dict[str, Download] = {}
        """By source: those under way, and those that failed."""
        self.ended = 0  # counts them all, so that one which ended at once is still seen as a change

    @property
    def under_way(self) -> list[str]:
        return [source for source, download in list(self.open.items()) if not download.error]

    def start(self, source: str) -> None:
        if not HUB_NAME.fullmatch(source):
            raise RequestError(f"{source} is not a name on the hub: write it as owner/name or owner/name:Q4_K_M.")
        if source not in self.open or self.open[source].error:
            self.open[source] = download = Download()
            threading.Thread(target=self._fetch, args=(source, download), name="download", daemon=True).start()

    def cancel(self, source: str) -> None:
        self.open.pop(source, None)

    def _fetch(self, source: str, download: Download) -> None:
        def report(progress: Progress) -> None:
            if self.open.get(source) is not download:
                raise _Cancelled
            download.progress = progress

        def warn(reason: str) -> None:
            download.warning = reason

        try:
            fetch(source, self._settings_for(source), report, warn)
            report(Progress("Done"))
            self.cancel(source)
        except (MullError, OSError) as error:
            download.error = str(error)
        except _Cancelled:
            pass
        finally:
            self.ended += 1
