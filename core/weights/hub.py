"""Choose the files that a model needs from a repository on the Hugging Face hub. Names only shortlist them."""

import contextlib
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path, PurePosixPath
from urllib.parse import unquote

import huggingface_hub as hub

from core.request.errors import HubError, LoadError
from core.request.events import Progress, Report
from core.weights.download import Preview, RemoteFile, download, explained, remote_file, repository_cache
from core.weights.folder import INDEX, Folder
from core.weights.gguf_file import SPLIT_SUFFIX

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


DEFAULT_TAG = "Q4_K_M"
_SETTINGS = re.compile(r"[^/]+\.(json|jinja)|\d_Pooling/config\.json|merges\.txt|vocab\.txt|(tokenizer|spiece)\.model")
_DRAFT_FILE = re.compile(r"(mtp|dflash|eagle3)-", re.IGNORECASE)
QUANTIZATION = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*)", re.IGNORECASE)


def _has_tag(name: str, tag: str) -> bool:
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", name, re.IGNORECASE))


class Repository:
    """A repository's files at one commit."""

    def __init__(self, name: str, commit: str, files: list[str], report: Report) -> None:
        self.name = name
        self.source = name  # of the model that is being fetched, with any tag
        self._commit = commit
        self._files = files
        self._report = report
        self.sizes: dict[str, int] = {}  # of its files, if they were asked for

    @classmethod
    def on_hub(cls, name: str, report: Report, *, with_sizes: bool = False) -> "Repository":
        report(Progress(f"Looking up {name}"))
        with explained(name):
            info = hub.model_info(name, timeout=15, files_metadata=with_sizes)
            sizes = {file.rfilename: file.size or 0 for file in info.siblings or []}
        found = cls(name, str(info.sha), list(sizes), report)
        found.sizes = sizes
        return found

    @classmethod
    def on_disk(cls, name: str, report: Report) -> Iterator["Repository"]:
        """Each commit that something was downloaded from: the one last used first, and then the newest.

        A commit's snapshot holds only what was asked for while it was the hub's latest.
        """
        main = repository_cache(name) / "refs" / "main"
        last_used = main.read_text().strip() if main.is_file() else None
        snapshots = (repository_cache(name) / "snapshots").glob("*")
        for snapshot in sorted(snapshots, key=lambda path: (path.name != last_used, -path.stat().st_mtime)):
            files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]
            yield cls(name, snapshot.name, files, report)

    @property
    def snapshot(self) -> Path:
        return repository_cache(self.name) / "snapshots" / self._commit

    def remember(self) -> None:
        """Make this the commit to use when the hub does not answer."""
        with contextlib.suppress(OSError):  # a cache may be shared, and read-only
            (repository_cache(self.name) / "refs").mkdir(exist_ok=True)
            (repository_cache(self.name) / "refs" / "main").write_text(self._commit)

    def fetch(self, names: Sequence[str], preview: Preview | None = None) -> list[Path]:
        if missing := [name for name in names if name not in self._files]:
            raise HubError(f"{self.name} lacks {missing[0]}: choose another repository.")
        with explained(self.name):
            return download(self.name, self._commit, names, self._report, preview, self.source)

    def remote(self, names: Sequence[str]) -> list[RemoteFile]:
        with explained(self.name):
            return [remote_file(self.name, self._commit, name) for name in names]

    def shard_names(self) -> list[str]:
        """The usual names of a checkpoint's weights, which leaves out other layouts of them."""
        return [name for name in self._files if re.fullmatch(r"model[-.][^/]*safetensors", name)]

    def has_safetensors(self) -> bool:
        return "config.json" in self._files and any(name.endswith(".safetensors") for name in self._files)

    def fetch_settings(self) -> Folder:
        """These come first, since they say which weights are needed and whether Mull can read them."""
        folder = Folder(self.fetch(["config.json"])[0].parent)
        self.fetch([name for name in self._files if _SETTINGS.fullmatch(name)])
        folder.refuse_quantized()
        return folder

    def fetch_weights(self, folder: Folder, preview: Preview) -> None:
        self.fetch(folder.shard_names() if INDEX in self._files else ["model.safetensors"], preview)

    def _ggufs(self, *, mmproj: bool) -> list[str]:
        names = (name for name in sorted(self._files) if name.lower().endswith(".gguf"))
        return [name for name in names if ("mmproj" in PurePosixPath(name).name.lower()) == mmproj]

    def gguf_models(self) -> dict[str, list[str]]:
        """Each model's files, by its name without the number of a part."""
        models = defaultdict(list)
        for name in self._ggufs(mmproj=False):
            imatrix = "imatrix" in name.lower() and not QUANTIZATION.search(name)
            if not imatrix and not _DRAFT_FILE.match(PurePosixPath(name).name):
                models[SPLIT_SUFFIX.sub("", name)].append(name)
        return models

    def gguf_parts(self, tag: str | None) -> list[str]:
        """The file or files of one quantization. Of `Q4_K_M` and `UD-Q4_K_M`, the plainer name wins."""
        models = self.gguf_models()
        matching = [model for model in models if _has_tag(model, SPLIT_SUFFIX.sub("", tag or DEFAULT_TAG))]
        if not matching and tag is None and len(models) == 1:
            matching = list(models)
        plainest = [model for model in matching if len(model) == min(map(len, matching))]
        if len(plainest) == 1:
            return models[plainest[0]]
        if plainest:
            raise LoadError(f"Several files fit ({', '.join(plainest)}): put one's name after the colon.")
        if tags := sorted({found[0] for model in models if (found := QUANTIZATION.search(model))}):
            wanted = tag or DEFAULT_TAG
            raise HubError(f"{self.name} has no {wanted}: after a colon, name one of {', '.join(tags)}.")
        lack = "GGUF file: leave out the tag" if tag else "safetensors or GGUF model: name another"
        raise HubError(f"{self.name} has no {lack}.")

    def mmproj_names(self) -> list[str]:
        """The likely mmproj files, best first."""
        return sorted(
            self._ggufs(mmproj=True), key=lambda name: [not _has_tag(name, t) for t in ("F16", "BF16", "F32")]
        )
