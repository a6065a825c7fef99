"""The files that pages have uploaded."""

from pathlib import Path

from gradio.utils import get_upload_folder


def discard_upload(path: Path) -> None:
    """So that no copy outlives its use. A page names the file, so nothing but an upload is ever deleted."""
    if path.resolve().is_relative_to(Path(get_upload_folder()).resolve()):
        path.unlink(missing_ok=True)
