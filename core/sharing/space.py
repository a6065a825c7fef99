"""Stage Mull as a Gradio Space, and publish it."""

import json
import shutil
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from urllib.parse import urlsplit

import httpx2
from huggingface_hub import HfApi, SpaceHardware
from huggingface_hub.errors import HfHubHTTPError, HFValidationError, OfflineModeIsEnabled
from huggingface_hub.utils import validate_repo_id

from core.media.urls import is_public
from core.request.errors import HubError, RequestError
from core.system.paths import ASSETS
from core.system.settings import ModelSettings, PublicSettings

PACKAGES = ("core", "ui", "assets")
PYTHON = "3.12"  # a version that ZeroGPU takes
ZERO_GPU = SpaceHardware.ZERO_A10G.value
_PATHS = ("model", "mmproj", "template", "tasks", "lora", "embedding_model", "rerank_model")
_CARD = """\
---
title: Mull
emoji: 💭
colorFrom: green
colorTo: gray
sdk: gradio
sdk_version: {gradio}
python_version: "{python}"
app_file: app.py
---

Drop in a picture or a video, ask, and watch the model think before it answers.

`space.json` holds this Space's settings. A variable of the same name in the Space's own settings wins.
"""


def variables(model: ModelSettings, caps: PublicSettings) -> dict[str, str]:
    """The settings that were given, as `MULL_…` variables. Never a key, since a Space's files can be read by anyone."""
    given = model.model_dump(mode="json", exclude_unset=True, exclude={"remote_key"})
    for name in _PATHS:
        if (value := given.get(name)) and (name in ("mmproj", "tasks", "lora") or _is_path(value)):
            flag = name.replace("_", "-")
            raise RequestError(f"--{flag} names a file of this machine, which a Space cannot read: use the hub's name.")
    if _is_private(given.get("model") or ""):
        raise RequestError("--model names a private address, which a Space cannot reach: give the server's public one.")
    given |= caps.model_dump(exclude_unset=True)
    return {
        f"MULL_{name.upper()}": value if isinstance(value, str) else json.dumps(value) for name, value in given.items()
    }


def _is_path(name: str) -> bool:
    return name != "demo" and "://" not in name and (Path(name).exists() or name.startswith(("/", ".", "~")))


def _is_private(name: str) -> bool:
    with suppress(ValueError):  # a host's name may lead anywhere
        host = urlsplit(name).hostname or ""
        return host == "localhost" or not is_public(host)
    return False


def stage(folder: Path, settings: dict[str, str]) -> list[Path]:
    """Gives the files."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        if any(folder.iterdir()):
            raise RequestError(f"{folder} is not empty: name a new folder.")
        for package in PACKAGES:
            ignored = shutil.ignore_patterns("__pycache__", ".*")
            shutil.copytree(ASSETS.parent / package, folder / package, ignore=ignored, copy_function=shutil.copyfile)
        shutil.copyfile(ASSETS.parent / "app.py", folder / "app.py")
        texts = {
            "README.md": _CARD.format(gradio=metadata.version("gradio"), python=PYTHON),
            "requirements.txt": "".join(f"{line}\n" for line in _requirements()),
            "space.json": json.dumps(settings, indent=1) + "\n",
        }
        for name, text in texts.items():
            (folder / name).write_text(text, "utf-8")
    except metadata.PackageNotFoundError as error:
        raise RequestError("Mull is not installed as a package: run `pip install .` first.") from error
    except OSError as error:
        raise RequestError(f"{folder} cannot be written ({error.strerror}): name another folder.") from error
    return sorted(path for path in folder.rglob("*") if path.is_file())


def check_space(name: str, hardware: str | None) -> None:
    try:
        validate_repo_id(name)
    except HFValidationError:
        name = ""
    if name.count("/") != 1:
        raise RequestError("A Space is named OWNER/NAME, in letters, digits and - _ . only: write it so.")
    if hardware and hardware not in (known := [kind.value for kind in SpaceHardware]):
        raise RequestError(f"There is no hardware {hardware}: use one of {', '.join(known)}.")


def publish(name: str, folder: Path, *, hardware: str | None, private: bool) -> str:
    """Gives the Space's address. Files that an earlier Mull left in its packages are deleted."""
    hub = HfApi()
    wanted = SpaceHardware(hardware) if hardware else None
    try:
        # A free account may create a Space only on ZeroGPU, so the hardware cannot wait.
        address = hub.create_repo(
            name, repo_type="space", space_sdk="gradio", space_hardware=wanted, private=private or None, exist_ok=True
        )
        # It may have been there already, with other settings.
        if private:
            hub.update_repo_settings(name, repo_type="space", private=True)
        if wanted and hub.get_space_runtime(name).requested_hardware != wanted:
            hub.request_space_hardware(name, wanted)
        hub.upload_folder(
            repo_id=name,
            repo_type="space",
            folder_path=folder,
            commit_message="Publish Mull",
            delete_patterns=[f"{package}/*" for package in PACKAGES],
        )
    except HfHubHTTPError as error:
        status = error.response.status_code
        said = error.server_message or f"HTTP {status}"
        raise HubError(f"The hub refused {name} ({said}): {_cure(status, hardware)}.") from error
    except (httpx2.HTTPError, OfflineModeIsEnabled) as error:
        raise HubError("The hub cannot be reached: check the connection, and run this again.") from error
    return str(address)


def _cure(status: int, hardware: str | None) -> str:
    if status in (401, 403):
        return "run `hf auth login` with a token that may write there"
    if status == 402 and hardware == ZERO_GPU:
        return "this account cannot have another ZeroGPU Space for free, so subscribe to PRO"
    if status == 402:
        return f"this hardware needs a paid plan, so subscribe, or ask for ZeroGPU with --hardware {ZERO_GPU}"
    return "try again"


def _requirements() -> list[str]:
    """Mull's own, but for `mcp`: the builder holds that to an older version, and a Space has no MCP servers."""
    return [line for line in metadata.requires("mull") or () if "extra ==" not in line and not line.startswith("mcp")]
