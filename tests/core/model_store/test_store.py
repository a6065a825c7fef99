"""Models on this machine: those of other programs, what each can do, and deleting those that Mull downloaded."""

import json
import shutil
from contextlib import closing
from pathlib import Path

import huggingface_hub
import pytest

from core.engine.choice import remember_choice
from core.engine.manager import ModelManager, Status
from core.model_store.catalogue import Traits, traits_of
from core.model_store.disk import listed_as, on_disk, resolved
from core.model_store.downloads import can_be_deleted, deletion_of
from core.models.locate import locate
from core.request.errors import RequestError
from core.sharing.policy import Policy
from core.system.preferences import read_preferences
from core.system.settings import ModelSettings
from tests.support.commands import mull
from tests.support.hub import COMMIT, GGUFS, PARTS, Q4_K_M, folder_files, pull
from tests.support.toy import MMPROJ, Q8_0, TOY
from ui.common.status import StatusView


@pytest.fixture(autouse=True)
def _nothing_downloaded(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))


def test_ollamas_models_are_used_in_place_each_with_its_own_projector(tmp_path, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    pull(store, "library/toy/3m", model=Q8_0, projector=MMPROJ)
    pull(store, "ada/blind/latest", model=Q4_K_M)
    pull(store, "library/cloud/latest")
    (store / "manifests/registry/library/toy/broken").write_text("{")
    blind, toy, _ = on_disk()
    assert (blind.name, toy.name, toy.place) == ("ada/blind:latest", "toy:3m", f"Ollama: {store}")
    assert [traits_of(model, ModelSettings()).sees for model in (blind, toy)] == [False, True]
    assert locate(toy.source).name == "toy:3m" and not can_be_deleted(toy)


def test_lm_studios_models_are_found_where_its_settings_put_them(tmp_path, monkeypatch):
    home, moved = tmp_path / "studio", tmp_path / "big disk"
    for folder, name in ((home / "models", "usual.gguf"), (moved, "moved.gguf")):
        (folder / "maker" / "repo").mkdir(parents=True)
        shutil.copy(Q8_0, folder / "maker" / "repo" / name)
    (home / "settings.json").write_text(json.dumps({"downloadsFolder": str(moved)}))
    (tmp_path / "pointer").write_text(f"{home}\n")
    monkeypatch.setattr("core.model_store.disk.LM_STUDIO_POINTER", str(tmp_path / "pointer"))
    assert [(model.name, model.place[:9]) for model in on_disk()[:-1]] == [
        ("moved", "LM Studio"),
        ("usual", "LM Studio"),
    ]


def test_a_models_traits_come_from_its_files(hub, monkeypatch):
    hub.add("ada/toy", folder_files(TOY / "model"))
    locate("ada/toy")
    for source in ("ada/toy", "demo"):
        assert traits_of(listed_as(source), ModelSettings()) == Traits(True, True, True, None, context=32768)
    monkeypatch.setattr("core.models.placement._free_after_release", lambda _: 1000)
    assert "of memory" in traits_of(listed_as("demo"), ModelSettings()).too_large


def bytes_in(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file() and not path.is_symlink())


def test_deleting_frees_what_it_said_and_keeps_a_shared_mmproj_to_the_last(hub, tmp_path, links):
    hub.add("ada/toy", GGUFS)
    for tag in ("Q8_0", "BF16"):
        locate(f"ada/toy:{tag}")
    remember_choice("ada/toy:BF16")
    before = bytes_in(tmp_path / "hub")
    deletion = deletion_of(listed_as("ada/toy:BF16"))
    freed = deletion.freed
    deletion.carry_out()
    assert freed == before - bytes_in(tmp_path / "hub") == sum(GGUFS[part].stat().st_size for part in PARTS)
    assert read_preferences().model is None and traits_of(listed_as("ada/toy:Q8_0"), ModelSettings()).sees
    assert deletion_of(listed_as("ada/toy:Q8_0")).freed == Q8_0.stat().st_size + MMPROJ.stat().st_size
    assert mull("models", "delete", "ada/toy:Q8_0", input="n\n").exit_code == 1 and len(on_disk()) == 2
    assert mull("models", "delete", "ada/toy:Q8_0", "--yes").exit_code == 0
    assert not list((tmp_path / "hub").glob("models--*"))


def test_what_another_program_downloaded_is_not_deleted(hub):
    hub.add("ada/toy", GGUFS)
    for name in ("Toy-Q8_0.gguf", "mmproj-F16.gguf"):
        theirs = huggingface_hub.hf_hub_download("ada/toy", name, revision=COMMIT)
    for tag in ("Q8_0", "Q4_K_M"):
        locate(f"ada/toy:{tag}")
    for source in ("ada/toy:Q8_0", "demo"):
        with pytest.raises(RequestError, match="no record of downloading"):
            deletion_of(listed_as(source))
    deletion_of(listed_as("ada/toy:Q4_K_M")).carry_out()
    assert [model.source for model in on_disk()] == ["ada/toy:Q8_0", "demo"] and Path(theirs).exists()


def test_another_programs_later_version_of_a_file_stays(hub, monkeypatch):
    hub.add("ada/toy", {"Toy-Q8_0.gguf": Q8_0})
    locate("ada/toy:Q8_0")
    monkeypatch.setattr("tests.support.hub.COMMIT", later := "1" * 40)
    hub.add("ada/toy", {"Toy-Q8_0.gguf": Q4_K_M})
    theirs = huggingface_hub.hf_hub_download("ada/toy", "Toy-Q8_0.gguf", revision=later)
    deletion = deletion_of(listed_as("ada/toy:Q8_0"))
    assert deletion.freed == Q8_0.stat().st_size
    deletion.carry_out()
    assert Path(theirs).read_bytes() == Q4_K_M.read_bytes()


def test_a_linked_model_keeps_its_name_and_the_mmproj_beside_the_link(tmp_path):
    (tmp_path / "linked.gguf").symlink_to(Q4_K_M)
    (tmp_path / "mmproj.gguf").symlink_to(MMPROJ)
    files = locate(resolved(str(tmp_path / "linked.gguf")))
    assert (files.name, files.mmproj.path.name) == ("linked", "mmproj.gguf")


def test_a_model_that_a_mull_runs_is_not_deleted(hub):
    hub.add("ada/toy", GGUFS)
    with closing(ModelManager(ModelSettings(model="ada/toy:Q8_0"))) as manager:
        manager.load()
        assert "is in use" in mull("models", "delete", "ada/toy:Q8_0", "--yes").stderr
    assert mull("models", "delete", "ada/toy:Q8_0", "--yes").exit_code == 0


def test_an_unfinished_download_is_listed_and_can_be_deleted(hub, tmp_path):
    def cancel(progress):
        if progress.fraction and progress.fraction > 0.6:
            raise KeyboardInterrupt

    hub.add("ada/toy", GGUFS)
    with pytest.raises(KeyboardInterrupt):
        locate("ada/toy:BF16", report=cancel)
    assert "unfinished" in next(line for line in mull("models").stdout.splitlines() if "ada/toy:BF16" in line)
    assert mull("models", "delete", "ada/toy:BF16", "--yes").exit_code == 0
    assert bytes_in(tmp_path / "hub") == 0 and "ada/toy" not in mull("models").stdout


def test_the_thinker_is_not_called_a_download_once_it_is_here(hub, monkeypatch):
    monkeypatch.setattr("ui.common.status.THINKER", "ada/toy")
    monkeypatch.setattr(Status, "offers_thinker", True)
    view = StatusView(ModelManager(ModelSettings()), Policy())
    assert "download" in view.value(Status())["thinker"]
    hub.add("ada/toy", folder_files(TOY / "model"))
    locate("ada/toy")
    assert "download" not in view.value(Status())["thinker"]


@pytest.mark.parametrize("named", [True, False])
def test_pack_is_for_one_model(loaded, monkeypatch, named):
    packs = []
    monkeypatch.setattr(
        "core.models.loading.load_model", lambda _, settings, *more: packs.append(settings.pack) or loaded
    )
    with closing(ModelManager(ModelSettings(model="first" if named else None, pack=4))) as manager:
        for name in ("first", "second", "first"):
            manager.load(name=name)
    assert packs == [4, None, 4]
