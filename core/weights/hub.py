"""Choose the files that a model needs from a repository on the Hugging Face hub. Names only shortlist them."""

import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePosixPath

import huggingface_hub as hub
from huggingface_hub.errors import GatedRepoError, HfHubHTTPError, RepositoryNotFoundError

from core.errors import HubError, LoadError
from core.progress import Progress, Report
from core.weights.download import NETWORK_ERRORS, download, repository_cache
from core.weights.folder import INDEX, Folder
from core.weights.gguf_file import SPLIT_SUFFIX

DEFAULT_TAG = "Q4_K_M"
_SETTINGS = re.compile(r"[^/]+\.(json|jinja)|merges\.txt|vocab\.txt|(tokenizer|spiece)\.model")
_QUANTISATION = re.compile(r"(?<![a-z0-9])(UD-)?([IT]?Q\d\w*|B?F16|F32|MXFP4\w*)", re.IGNORECASE)


def _has_tag(name: str, tag: str) -> bool:
    return bool(re.search(rf"(?<![a-z0-9]){re.escape(tag)}(?!\w)", name, re.IGNORECASE))


class Repository:
    """A repository's files at one commit. If the hub does not answer, what was downloaded before stands in for it."""

    def __init__(self, name: str, report: Report) -> None:
        self.name, self._report = name, report
        self._unreachable: HubError | None = None
        report(Progress(f"Looking up {name}"))
        try:
            info = hub.model_info(name, timeout=15)
            self._commit, self._files = str(info.sha), [file.rfilename for file in info.siblings or []]
        except NETWORK_ERRORS as error:
            self._unreachable = self._explain(error)
            main = repository_cache(name) / "refs" / "main"
            if not main.is_file():
                raise self._unreachable from error
            self._commit = main.read_text().strip()
            snapshot = repository_cache(name) / "snapshots" / self._commit
            self._files = [path.relative_to(snapshot).as_posix() for path in snapshot.rglob("*") if path.is_file()]

    def _explain(self, error: Exception) -> HubError:
        if isinstance(error, GatedRepoError):
            return HubError(f"{self.name} is gated: accept its terms on the hub, then sign in with `hf auth login`.")
        if isinstance(error, RepositoryNotFoundError):
            return HubError(
                f"The hub has no model {self.name}: check the name, or run `hf auth login` if it is private."
            )
        if isinstance(error, HfHubHTTPError):
            status = error.response.status_code
            return HubError(
                f"The hub would not supply {self.name} (HTTP {status}): try later, or name a model on disk."
            )
        return HubError(f"The hub cannot be reached for {self.name}: check the connection, or name a model on disk.")

    def fetch(self, names: Sequence[str]) -> list[Path]:
        if missing := [name for name in names if name not in self._files]:
            raise self._unreachable or HubError(f"{self.name} lacks {missing[0]}: choose another repository.")
        try:
            return download(self.name, self._commit, names, self._report)
        except NETWORK_ERRORS as error:
            raise self._explain(error) from error

    def has_safetensors(self) -> bool:
        return "config.json" in self._files and any(name.endswith(".safetensors") for name in self._files)

    def fetch_folder(self) -> Folder:
        """The settings first, since they say which weights are needed and whether Mull can read them."""
        folder = Folder(self.fetch([name for name in self._files if _SETTINGS.fullmatch(name)])[0].parent)
        folder.refuse_quantised()
        self.fetch(folder.shard_names() if INDEX in self._files else ["model.safetensors"])
        return folder

    def _ggufs(self, *, mmproj: bool) -> list[str]:
        names = (name for name in sorted(self._files) if name.lower().endswith(".gguf"))
        return [name for name in names if ("mmproj" in PurePosixPath(name).name.lower()) == mmproj]

    def gguf_parts(self, tag: str | None) -> list[str]:
        """The file or files of one quantisation. Of `Q4_K_M` and `UD-Q4_K_M`, the plainer name wins."""
        models = defaultdict(list)
        for name in self._ggufs(mmproj=False):
            if "imatrix" not in name.lower() or _QUANTISATION.search(name):
                models[SPLIT_SUFFIX.sub("", name)].append(name)
        matching = [model for model in models if _has_tag(model, tag or DEFAULT_TAG)]
        if not matching and tag is None and len(models) == 1:
            matching = list(models)
        plainest = [model for model in matching if len(model) == min(map(len, matching))]
        if len(plainest) == 1:
            return models[plainest[0]]
        if plainest:
            raise LoadError(f"Several files fit ({', '.join(plainest)}): put one's name after the colon.")
        if tags := sorted({found[0] for model in models if (found := _QUANTISATION.search(model))}):
            wanted = tag or DEFAULT_TAG
            raise self._unreachable or HubError(
                f"{self.name} has no {wanted}: after a colon, name one of {', '.join(tags)}."
            )
        lack = "GGUF file: leave out the tag" if tag else "safetensors or GGUF model: name another"
        raise self._unreachable or HubError(f"{self.name} has no {lack}.")

    def mmproj_names(self) -> list[str]:
        """The likely mmproj files, best first."""
        return sorted(
            self._ggufs(mmproj=True), key=lambda name: [not _has_tag(name, t) for t in ("F16", "BF16", "F32")]
        )
