"""How a model on the hub is named."""

import re
from urllib.parse import unquote

from core.request.errors import LoadError

HUB_NAME = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(:(?P<tag>\w[\w ./+()-]*))?")
_LINK = re.compile(
    r"(?:https?://)?(?:www\.)?(?:huggingface|hf)\.co/(?P<name>[^/?#]+/[^/?#]+)"
    r"(?:/(?:blob|resolve)/(?P<revision>[^/]+)/(?P<file>[^?#]+\.gguf)|/?\?show_file_info=(?P<shown>[^&#]+\.gguf))?",
    re.IGNORECASE,
)


def without_link(model: str) -> str:
    """A link to the hub's site as `owner/name`, or as `owner/name:file` if it leads to a GGUF. Other text stays."""
    link = _LINK.match(model)
    if not link:
        return model
    if link["revision"] not in (None, "main"):
        raise LoadError(f"This link names the revision {link['revision']}, and Mull fetches only main: link to that.")
    file = link["file"] or link["shown"]
    return f"{link['name']}:{unquote(file)}" if file else link["name"]
