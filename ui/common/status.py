"""The header and the banner: which model runs, why, and how its loading goes."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from core.engine.choice import THINKER, THINKER_DOWNLOAD_BYTES
from core.engine.manager import QWEN_LABEL, ModelManager, Status
from core.request.errors import MullError
from core.request.events import gigabytes, silent
from core.sharing.policy import Policy
from core.weights.folder import Folder
from core.weights.hub import Repository

REFRESH_SECONDS = 0.25


def _thinker_offer() -> str:
    folders = (Folder(repository.snapshot) for repository in Repository.on_disk(THINKER, silent))
    is_here = False
    with suppress(MullError, OSError):
        is_here = any(map(_is_whole, folders))
    download = "" if is_here else f"{gigabytes(THINKER_DOWNLOAD_BYTES)} download, "
    return f"Watch {THINKER.partition('/')[2]} think ({download}text only)"


def _is_whole(folder: Folder) -> bool:
    return all((folder.path / name).is_file() for name in folder.shard_names() or ["model.safetensors"])


def _shown(status: Status) -> dict[str, Any]:
    return {
        "model": f"{status.model.name} · {_device(status.model.device)}" if status.model else "",
        "runtime": status.model and status.model.runtime,
        "notices": status.notices,
        "error": status.error,
        "stage": status.progress and status.progress.stage,
        "fraction": status.progress and status.progress.fraction,
        "again": None if status.progress else _again(status),
        "sees": status.model.sees if status.model else True,
        "context": status.model and status.model.context,
        "thinker": _thinker_offer() if status.offers_thinker and not status.progress else None,
    }


def _device(name: str) -> str:
    """Or the kind of server that the model runs on."""
    return name.upper() if name.startswith(("cpu", "cuda", "mlx")) else name


def _again(status: Status) -> str | None:
    if status.error or not status.fallback:
        return status.error and "Try again"
    return "Try Qwen3.5 again" if status.fallback.wanted == QWEN_LABEL else "Try again"


@dataclass(frozen=True)
class StatusView:
    manager: ModelManager
    policy: Policy

    def value(self, status: Status) -> dict[str, Any]:
        if self.policy.own_machine:
            return _shown(status) | {"can_switch": True}
        return _shown(status.for_visitors()) | {"again": None, "thinker": None}

    async def follow(self) -> AsyncIterator[dict[str, Any]]:
        """Until loading has ended."""
        while True:
            status = self.manager.status
            yield self.value(status)
            if status.progress is None:
                return
            await asyncio.sleep(REFRESH_SECONDS)

    def try_again(self) -> None:
        if self.policy.own_machine and (self.manager.status.fallback or self.manager.status.error):
            self.manager.try_again()

    def use_thinker(self) -> None:
        if self.policy.own_machine and self.manager.status.offers_thinker:
            self.manager.load_in_background(name=THINKER, remember=True)
