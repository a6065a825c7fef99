"""Search the hub, and tell of each form of a repository's model how large it is, whether it fits, and how it runs."""

import re
from dataclasses import dataclass
from pathlib import PurePosixPath

import huggingface_hub as hub
from huggingface_hub.utils import build_hf_headers

from core.model_store.catalogue import Fit, Offer, fits
from core.models.chat_files import check_chats
from core.models.locate import Expected, expected_folder, expected_gguf, headers_of
from core.models.verdict import Verdict, verdict_on
from core.request.errors import HubError, LoadError, RequestError
from core.request.events import silent
from core.system.settings import ModelSettings
from core.weights.download import explained
from core.weights.hub import HUB_NAME, QUANTIZATION, Repository

ASKED_FOR, SHOWN = 60, 20
CHAT_TASKS = (None, "text-generation", "image-text-to-text", "video-text-to-text", "any-to-any")  # GGUFs may name none
MIN_BITS = 4.5  # that a weight takes in memory
WIDER_IN_MEMORY = 1.1  # than in its file, is a quantized weight


@dataclass(frozen=True)
class Found:
    repository: str
    downloads: int


@dataclass(frozen=True)
class Form:
    source: str  # as `--model` takes it
    name: str
    download: int  # bytes
    fit: Fit


@dataclass(frozen=True)
class Listing:
    runs: str  # as in a `Verdict`
    reason: str
    forms: list[Form]


def search(words: str) -> list[Found]:
    """The most downloaded first."""
    if not words.strip():
        raise RequestError("There is nothing to search for: type a part of a model's name, such as gemma.")
    query: dict[str, str | int] = {"search": words.strip(), "sort": "downloads", "limit": ASKED_FOR}
    with explained("the search"):  # `list_models` has no time limit, and keeps trying for half a minute
        address = f"{hub.hf_api.api.endpoint}/api/models"
        response = hub.get_session().get(address, params=query, headers=build_hf_headers(), timeout=15)
        hub.hf_raise_for_status(response)
        chatting = [model for model in response.json() if model.get("pipeline_tag") in CHAT_TASKS]
        return [Found(str(model["id"]), int(model.get("downloads") or 0)) for model in chatting[:SHOWN]]


def listing_of(name: str, settings: ModelSettings) -> Listing:
    """It fetches the headers of one form, and a checkpoint's settings, but no weights."""
    if not (named := HUB_NAME.fullmatch(name)) or named["tag"]:
        raise RequestError(f"{name} is not a repository on the hub: write it as owner/name.")
    repository = Repository.on_hub(name, silent, with_sizes=True)
    forms = _forms(repository)
    if not forms:
        return Listing("no", f"{name} has no safetensors or GGUF model: choose another.", [])
    try:
        expected = _expected(repository, next((files for _, form, files in forms if form == "Q4_K_M"), forms[0][2]))
        verdict = verdict_on(expected)
    except HubError:
        raise
    except LoadError as error:
        verdict = Verdict("no", str(error))
    if verdict.runs == "no":
        return Listing(*verdict, [])
    weights = sum(tensor.size for tensor in expected.tensors.values())
    tower = sum(repository.sizes.get(file, 0) for file in repository.mmproj_names()[:1])
    offers = []
    for source, form, files in forms:
        size = sum(repository.sizes.get(file, 0) for file in files)
        held = max(size * (1 if re.search("F16|F32|safetensors", form) else WIDER_IN_MEMORY), weights * MIN_BITS / 8)
        beside = tower if files[0].endswith(".gguf") else 0
        on_cpu = 4 * weights if verdict.runs == "transformers" else round(held) + beside
        offers.append(Offer(source, name, form, "", size + beside, on_cpu, 2 * weights + beside))
    fit = fits(settings, offers)
    listed = [Form(offer.source, offer.form, offer.download, fit[offer.source]) for offer in offers]
    return Listing(*verdict, sorted(listed, key=lambda form: form.download))


def _forms(repository: Repository) -> list[tuple[str, str, list[str]]]:
    """Each one's source, its short name, and its files. A GGUF goes by its tag, unless that would name another."""
    forms = []
    for model, files in repository.gguf_models().items():
        tag = found[-1][0] if (found := list(QUANTIZATION.finditer(PurePosixPath(model).name))) else model
        try:
            tag = tag if repository.gguf_parts(tag) == files else model
        except (LoadError, HubError):
            tag = model
        forms.append((f"{repository.name}:{tag}", tag, files))
    if repository.has_safetensors() and repository.shard_names():
        forms.append((repository.name, "safetensors", repository.shard_names()))
    return forms


def _expected(repository: Repository, files: list[str]) -> Expected:
    name = repository.name.partition("/")[2]
    if files[0].endswith(".gguf"):
        headers = headers_of(repository.remote(files))
        expected = expected_gguf(name, headers, whole=True) if headers else None
    else:
        expected = expected_folder(name, repository.fetch_settings(), repository.remote(files), whole=True)
    if not expected or not expected.weights:
        raise HubError(f"The header of {files[0]} cannot be read from the hub: try later.")
    check_chats(name, expected.weights)
    return expected
