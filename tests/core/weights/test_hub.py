"""Downloads, from the hub's real layouts."""

import json
import shutil
from contextlib import closing
from types import SimpleNamespace

import pytest
from gguf import GGMLQuantizationType as Kind

import core
from benchmarks.process import free_port
from core import LoadError
from core.model_store.disk import in_folder, on_disk, resolved
from core.model_store.downloads import fetch
from core.models.loading import load_model
from core.models.locate import locate
from core.request.errors import HubError
from core.request.events import silent
from core.system.settings import ModelSettings
from tests.support.ggufs import rewrite
from tests.support.hub import GGUFS, PARTS, Q4_K_M, folder_files
from tests.support.models import ODD_MMPROJ, shard
from tests.support.toy import MMPROJ, Q8_0, TOY


@pytest.mark.parametrize(
    ("tag", "files"),
    [
        ("", ["Toy-Q4_K_M.gguf"]),
        (":q8_0", ["Toy-Q8_0.gguf"]),
        (":UD-Q4_K_XL", ["Toy-UD-Q4_K_XL.gguf"]),
        (":Q4_K_XL", ["Toy-UD-Q4_K_XL.gguf"]),
        (":BF16", PARTS),
    ],
)
def test_only_the_needed_ggufs_are_fetched(hub, tag, files):
    hub.add("a/toy", GGUFS)
    assert locate(f"a/toy{tag}").mmproj.path.name == "mmproj-F16.gguf"
    assert [name for name, _ in hub.downloads] == [*files, "mmproj-F16.gguf"]


def test_metadata_confirms_the_mmproj(hub):
    hub.add("a/toy", {"toy.gguf": Q8_0, "mmproj-F16.gguf": ODD_MMPROJ, "vision/mmproj-F32.gguf": MMPROJ})
    assert locate("a/toy").mmproj.path.name == "mmproj-F32.gguf"


def test_only_the_needed_safetensors_are_fetched(hub, tmp_path):
    shard(folder := shutil.copytree(TOY / "model", tmp_path / "toy"))
    hub.add(
        "a/toy",
        folder_files(folder)
        | dict.fromkeys(["pytorch_model.bin", "consolidated.safetensors", "onnx/config.json"], b"x"),
    )
    files = locate("a/toy")
    assert (files.name, len(files.weights.tensors())) == ("toy", len(locate(str(folder)).weights.tensors()))
    assert sorted(name for name, _ in hub.downloads) == sorted(folder_files(folder))


def test_a_quantized_checkpoint_is_refused_before_its_weights_are_fetched(hub):
    hub.add("a/toy", {"config.json": b'{"quantization_config": {"quant_method": "gptq"}}', "model.safetensors": b"x"})
    with pytest.raises(LoadError, match="GPTQ"):
        locate("a/toy")
    assert hub.downloads == [("config.json", 0)]


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("a/toy:Q4_K", "name one of BF16, Q4_K_M, Q8_0, UD-Q4_K_M, UD-Q4_K_XL"),
        ("a/toy:F16", "has no F16"),
        ("a/typo", "no model a/typo"),
    ],
)
def test_a_wrong_name_says_what_there_is(hub, name, message):
    hub.add("a/toy", GGUFS)
    with pytest.raises(HubError, match=message):
        locate(name)


def test_a_download_reports_progress_and_resumes(hub, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 100_000)
    hub.add("a/toy", {"toy.gguf": Q8_0})

    def interrupt(progress):
        if (progress.fraction or 0) > 0.4:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        locate("a/toy", report=interrupt)
    seen = []
    assert locate("a/toy", report=seen.append).weights.path.read_bytes() == Q8_0.read_bytes()
    assert hub.downloads == [("toy.gguf", 0), ("toy.gguf", 1_300_000)]
    shares = [progress.fraction for progress in seen if progress.fraction is not None]
    assert shares == sorted(shares)
    assert (round(shares[0], 2), shares[-1], seen[-1].stage) == (0.37, 1, "Downloading a/toy: 3 MB of 3 MB")


def test_a_damaged_download_is_not_kept(hub):
    hub.add("a/toy", {"toy.gguf": Q8_0})
    hub.damaged = True
    with pytest.raises(HubError, match="damaged"):
        locate("a/toy")
    hub.damaged = False
    assert locate("a/toy").weights.architecture == "qwen35"


def test_what_was_downloaded_works_with_no_hub(hub, point_hub_at):
    hub.add("a/toy", GGUFS)
    first = locate("a/toy:BF16")
    locate("a/toy:BF16")
    assert len(hub.downloads) == 3
    point_hub_at(f"http://127.0.0.1:{free_port()}")
    again = locate("a/toy:BF16")
    assert (again.weights.path, again.mmproj.path) == (first.weights.path, first.mmproj.path)
    with pytest.raises(HubError, match="cannot be reached"):
        locate("a/toy:Q8_0")


def test_a_failed_update_leaves_the_last_whole_download_in_use(hub, monkeypatch):
    hub.add("a/toy", GGUFS)
    first = locate("a/toy")
    monkeypatch.setattr("tests.support.hub.COMMIT", "1" * 40)
    hub.add("a/toy", GGUFS | {"mmproj-F16.gguf": b"new"})
    hub.damaged = True
    assert locate("a/toy").mmproj.path == first.mmproj.path


def test_a_file_can_be_named_when_a_tag_fits_several(hub):
    hub.add("a/toy", {"a-Q8_0.gguf": Q8_0, "b-Q8_0.gguf": b""})
    with pytest.raises(LoadError, match="Several files fit"):
        locate("a/toy:Q8_0")
    assert "reads only text" in locate("a/toy:a-Q8_0.gguf").notes[0]


def test_a_new_commit_hides_no_download_and_repeats_none(hub, links, point_hub_at, monkeypatch, tmp_path):
    hub.add("a/toy", GGUFS)
    locate("a/toy:Q8_0")
    locate("a/toy:Q4_K_M")
    monkeypatch.setattr("tests.support.hub.COMMIT", "1" * 40)
    assert "1" * 40 in str(locate("a/toy:Q4_K_M").weights.path)
    assert len(hub.downloads) == 3
    files = {path.stat().st_ino: path.stat().st_size for path in (tmp_path / "hub").rglob("*") if path.is_file()}
    assert sum(files.values()) < 1000 + sum(path.stat().st_size for path in (Q8_0, Q4_K_M, MMPROJ))
    assert [found.source for found in on_disk()] == ["a/toy:Q4_K_M", "a/toy:Q8_0", "demo"]
    point_hub_at(f"http://127.0.0.1:{free_port()}")
    assert locate("a/toy:Q8_0").mmproj.path.read_bytes() == MMPROJ.read_bytes()


def test_a_draft_heads_side_file_is_no_model(hub, tmp_path):
    side = rewrite(Q8_0, tmp_path / "side.gguf", keep=lambda name: not name.startswith("blk.") or "blk.4." in name)
    other = rewrite(Q8_0, tmp_path / "other.gguf", {"general.architecture": "dflash"})
    hub.add("a/toy", {"Toy-27B-long-name-Q8_0.gguf": Q8_0, "mtp-Toy-Q8_0.gguf": side, "dflash-Toy-Q4_0.gguf": other})
    assert locate("a/toy:Q8_0").name == locate("a/toy").name == "Toy-27B-long-name-Q8_0"
    shutil.copy(Q8_0, tmp_path)
    assert locate(str(tmp_path)).name == "toy-Q8_0"
    assert [found.name for found in in_folder(tmp_path) if found.place == str(tmp_path)] == ["toy-Q8_0"]
    with pytest.raises(LoadError, match=r"not a model \(draft file"):
        locate(str(side))


@pytest.mark.parametrize(
    ("link", "first_file"),
    [
        ("https://huggingface.co/a/toy", "Toy-Q4_K_M.gguf"),
        ("hf.co/a/toy:Q8_0", "Toy-Q8_0.gguf"),
        ("https://huggingface.co/a/toy/tree/main", "Toy-Q4_K_M.gguf"),
        ("https://huggingface.co/a/toy/blob/main/Toy-UD-Q4_K_XL.gguf", "Toy-UD-Q4_K_XL.gguf"),
        ("https://huggingface.co/a/toy/resolve/main/Toy-Q8_0.gguf?download=true", "Toy-Q8_0.gguf"),
        ("https://huggingface.co/a/toy?show_file_info=BF16%2FToy-BF16-00002-of-00002.gguf", PARTS[0]),
    ],
)
def test_a_pasted_link_leads_to_its_file(hub, link, first_file):
    hub.add("a/toy", GGUFS)
    with closing(core.load(link)) as engine:
        assert (engine.info.device, hub.downloads[0][0]) == ("cpu", first_file)
    assert locate(resolved(f" {link}\n")).weights.path.name == first_file.rpartition("/")[2]


def test_a_link_to_another_revision_is_refused():
    with pytest.raises(LoadError, match="names the revision v2"):
        locate("https://huggingface.co/a/toy/blob/v2/Toy-Q8_0.gguf")


@pytest.mark.parametrize(("name", "widened"), [("a/low", True), ("a/split:BF16", False), ("a/folder", False)])
def test_a_model_that_cannot_fit_is_told_of_before_its_download(hub, tmp_path, monkeypatch, name, widened):
    low = rewrite(Q8_0, tmp_path / "a.gguf", convert=lambda name: Kind.TQ2_0 if "ffn_" in name else None)
    hub.add("a/low", {"toy.gguf": low})
    hub.add("a/split", GGUFS)
    hub.add("a/folder", folder_files(TOY / "model"))
    monkeypatch.setattr("core.models.locate.WORTH_A_LOOK", 0)
    monkeypatch.setattr("core.models.placement._free_after_release", lambda _: 502 * 10**6)

    def weights():
        return [file for file, _ in hub.downloads if file.endswith((".gguf", ".safetensors"))]

    with pytest.raises(LoadError, match=r"needs 50\d MB of memory and 502 MB is free.*not downloaded") as refusal:
        load_model(name, ModelSettings())
    assert not weights() and ("Its files have only" in str(refusal.value)) == widened
    when_warned = []
    fetch(name, ModelSettings(), silent, lambda reason: when_warned.append(weights()))
    assert when_warned == [[]] and weights()


@pytest.mark.parametrize(
    ("name", "reason"),
    [("a/embedder", "it is a BertModel"), ("a/listener", "no chat template"), ("a/gguf", "no chat template")],
)
def test_a_model_that_cannot_chat_is_refused_before_its_download(hub, tmp_path, name, reason):
    for repository, architecture in (("a/embedder", "BertModel"), ("a/listener", "WhisperForConditionalGeneration")):
        config = json.dumps({"architectures": [architecture]}).encode()
        hub.add(repository, {"config.json": config, "model.safetensors": b"x"})
    bert = rewrite(Q8_0, tmp_path / "a.gguf", {"general.architecture": "bert", "tokenizer.chat_template": ""})
    hub.add("a/gguf", {"a.gguf": bert})
    with pytest.raises(LoadError, match=f"cannot chat, since .*{reason}"):
        fetch(name, ModelSettings(), silent, print)
    with pytest.raises(LoadError, match=reason):
        load_model(name, ModelSettings())
    assert {file for file, _ in hub.downloads} <= {"config.json"}
    fetch(name, ModelSettings(embedding_model=name), silent, print)
    assert {file for file, _ in hub.downloads} - {"config.json"}


def test_a_download_leaves_room_for_chats(hub, monkeypatch):
    hub.add("a/toy", {"toy.gguf": Q8_0})
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=Q8_0.stat().st_size + 1))
    with pytest.raises(LoadError, match="kept for chats"):
        locate("a/toy")
    assert not hub.downloads
