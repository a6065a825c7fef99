"""What is slow at a first start is done once: quantizing for `--pack`, and compiling the kernels."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from hypothesis import given
from hypothesis import strategies as st

from core.kernels.cpu import precompile
from core.models import weight_cache
from core.models.loading import load_model
from core.models.placement import CPU_WORKING_BYTES
from core.request.errors import LoadError
from core.system.settings import ModelSettings
from core.weights.stored import Stored
from tests.support.commands import python
from tests.support.models import load, logits
from tests.support.random_models import EXPERTS, text_model
from tests.support.toy import Q8_0, TOY


@pytest.fixture
def kept(tmp_path, monkeypatch):
    monkeypatch.setenv("MULL_HOME", str(tmp_path / "home"))
    return lambda: sorted((tmp_path / "home/packed").glob("*"))


def packs(path, bits=4):
    seen = []
    load_model(str(path), ModelSettings(pack=bits), seen.append)
    return [progress.fraction for progress in seen if progress.stage.startswith("Quantizing")]


def test_a_model_is_quantized_at_its_first_start_only(kept, monkeypatch):
    shares = packs(TOY / "model")
    assert shares == sorted(shares) and shares[0] < 0.5 < 0.9 < shares[-1]
    first = logits(TOY / "model", pack=4)
    monkeypatch.setattr(gguf, "quantize", None)
    assert np.array_equal(logits(TOY / "model", pack=4), first)
    assert len(kept()) == 1


def test_a_changed_model_or_a_cut_off_file_is_quantized_again_and_old_files_go(kept, tmp_path):
    folder = shutil.copytree(TOY / "model", tmp_path / "toy")
    assert packs(folder) and not packs(folder)
    kept()[0].write_bytes(b"cut")
    kept()[0].with_name(".left by a killed start").write_bytes(b"x")
    assert packs(folder) and len(kept()) == 1
    (folder / "model.safetensors").touch()
    assert packs(folder) and len(kept()) == 1
    for number in range(weight_cache.KEPT_FILES):
        folder = shutil.copytree(folder, tmp_path / str(number))
        assert packs(folder)
    assert len(kept()) == weight_cache.KEPT_FILES and not packs(folder)


def test_a_nearly_full_disk_keeps_nothing_and_gives_the_same_model(kept, monkeypatch, caplog):
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=weight_cache.CACHE_RESERVE))
        unkept = logits(TOY / "model", pack=8)
    assert not kept() and "the disk is nearly full" in caplog.text
    assert np.array_equal(logits(TOY / "model", pack=8), unkept)


def test_on_a_nearly_full_disk_other_models_quantized_weights_give_way(kept, monkeypatch):
    assert packs(TOY / "model", 4) and packs(TOY / "model", 8)
    in_use = min(kept(), key=lambda path: path.stat().st_size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=weight_cache.CACHE_RESERVE - 1))
    assert not packs(TOY / "model", 4) and kept() == [in_use]


@given(start=st.integers(0, 11), count=st.integers(1, 12), order=st.permutations(range(4)))
def test_any_rows_of_a_stacked_reordered_and_reshaped_matrix_are_the_right_ones(start, count, order):
    values = np.arange(24 * 3, dtype=np.float32).reshape(24, 3)
    parts = [Stored.of(values[:5]), Stored.of(values[5:6]).converted(Kind.BF16), Stored.of(values[6:])]
    stop, stored = min(start + count, 12), Stored.stacked(parts).reordered(np.array(order)).reshaped(6)
    assert np.array_equal(stored.floats(start, stop), values.reshape(6, 4, 3)[:, order].reshape(12, 6)[start:stop])


@pytest.mark.process
def test_after_the_compiler_has_run_a_reply_compiles_nothing(loaded):
    code = """
import core, numba.core.event, pathlib
with numba.core.event.install_recorder("numba:compile") as compiled:
    for model in ("demo", "tests/data/odd"):
        engine = core.load(model)
        picture = core.Attachment.from_path("tests/data/media/red-top.png")
        engine.stream(core.Request([core.Message("user", [picture])], stopping=core.Stopping(max_tokens=9))).result()
        engine.close()
print(len(compiled.buffer))
"""
    assert precompile._finished_mark().exists()
    assert python("-c", code) == "0\n"


def test_compiling_starts_before_the_download_and_reports_its_progress(hub, tmp_path, monkeypatch):
    """The compiler here is a script that waits until the download has been seen."""
    script = tmp_path / "python"
    script.write_text(
        f"#!{sys.executable}\nimport pathlib, time\nprint(0.5, flush=True)\n"
        f"while not pathlib.Path({str(tmp_path / 'go')!r}).exists(): time.sleep(0.01)\n"
    )
    script.chmod(0o700)
    monkeypatch.setattr(sys, "executable", str(script))
    monkeypatch.setattr(precompile, "_finished_mark", lambda: tmp_path / "no mark")
    hub.add("a/toy", {path.name: path for path in (TOY / "model").iterdir()})
    stages = []

    def report(progress):
        stages.append(progress.stage.split()[0])
        if progress.stage.startswith("Downloading"):
            assert precompile.start_compiling.cache_info().currsize == 1
        if (progress.stage, progress.fraction) == (precompile.STAGE, 0.5):
            (tmp_path / "go").touch()

    precompile.start_compiling.cache_clear()
    try:
        load_model("a/toy", ModelSettings(), report)
    finally:
        (tmp_path / "go").touch()
        precompile.start_compiling.cache_clear()
    assert list(dict.fromkeys(stages)) == ["Looking", "Downloading", "Loading", "Compiling"]
    assert stages[-1] == "Loading"


def test_a_gguf_is_laid_out_at_its_first_start_and_mapped_at_the_next(kept, monkeypatch):
    plain = logits(Q8_0)
    monkeypatch.setattr("core.models.loading.MIN_CACHED_BYTES", 0)
    assert not kept() and np.array_equal(logits(Q8_0), plain) and len(kept()) == 1
    monkeypatch.setattr("core.kernels.layout._fill_runs", None)
    assert np.array_equal(logits(Q8_0), plain)


def test_experts_that_do_not_fit_in_memory_are_read_from_disk(kept, monkeypatch, tmp_path):
    text_model(path := tmp_path / "experts", "qwen3_moe", **EXPERTS, head_dim=32)
    whole, size = logits(path), (path / "model.safetensors").stat().st_size
    monkeypatch.setattr("core.models.placement.held_bytes", lambda _: 0)
    monkeypatch.setattr("core.models.placement.free_bytes", lambda _: CPU_WORKING_BYTES + int(0.9 * size))
    assert any("experts are read from disk" in note for note in load(path).notes) and len(kept()) == 1
    assert np.array_equal(logits(path), whole)
    kept()[0].unlink()
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=0))
    with pytest.raises(LoadError, match="prepared copy on disk"):
        load(path)


def test_the_vision_tower_is_loaded_at_first_need():
    model = load("demo").model
    assert "visual" not in vars(model) and model.visual


def test_a_file_that_windows_will_not_let_go_does_not_stop_a_load(kept, monkeypatch, tmp_path):
    """There, a file cannot be erased while another Mull has it mapped."""
    folder = shutil.copytree(TOY / "model", tmp_path / "toy")
    first = logits(folder, pack=8)
    (folder / "model.safetensors").touch()
    unlink = Path.unlink

    def refusing(path, **others):
        if path in kept():
            raise PermissionError("the file is in use by another process")
        unlink(path, **others)

    monkeypatch.setattr(Path, "unlink", refusing)
    assert np.array_equal(logits(folder, pack=8), first) and len(kept()) == 2
