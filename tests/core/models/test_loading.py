"""Models on disk: the layouts that load, and one sentence for each that does not."""

import contextlib
import shutil
import subprocess
import sys

import gguf
import numpy as np
import pytest
from gguf import GGMLQuantizationType as Kind
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file, save_file

from benchmarks.process import free_port
from core import LoadError, Request, RequestError
from core.models import placement
from core.models.locate import locate
from core.weights.gguf_file import read_gguf
from tests.support.ggufs import rewrite
from tests.support.models import ODD, ODD_MMPROJ, cut, edit, load, logits, shard, text_setting
from tests.support.toy import MEDIA, MMPROJ, Q8_0, TOY, user


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(TOY / "model", tmp_path / "toy")


@pytest.mark.parametrize("path", [TOY / "gguf/toy-mixed.gguf", ODD, MMPROJ], ids=lambda path: path.stem)
def test_our_header_reader_equals_the_librarys(path):
    ours, theirs = read_gguf(path), gguf.GGUFReader(path)
    assert ours.metadata == {
        key: field.contents() for key, field in theirs.fields.items() if not key.startswith("GGUF.")
    }
    assert list(ours.tensors) == [tensor.name for tensor in theirs.tensors]
    for tensor in theirs.tensors:
        assert np.array_equal(
            ours.tensors[tensor.name].floats().ravel(), gguf.dequantize(tensor.data, tensor.tensor_type).ravel()
        )


@given(
    changes=st.lists(st.tuples(st.integers(0, 2500), st.integers(0, 255)), max_size=4), length=st.integers(0, 600000)
)
def test_a_damaged_header_is_read_or_refused(tmp_path_factory, changes, length):
    data = bytearray(MMPROJ.read_bytes())
    for place, byte in changes:
        data[place] = byte
    path = tmp_path_factory.getbasetemp() / "damaged.gguf"
    path.write_bytes(data[:length])
    with contextlib.suppress(LoadError):
        assert all(
            len(tensor.read(0, tensor.rows)) == tensor.rows
            for tensor in read_gguf(path).tensors.values()
            if tensor.size
        )


def test_names_do_not_matter(tmp_path):
    shutil.copy(Q8_0, tmp_path / "brain.bin")
    shutil.copy(MMPROJ, tmp_path / "eyes")
    assert np.array_equal(logits(tmp_path / "brain.bin", MEDIA / "red-top.png"), logits(Q8_0, MEDIA / "red-top.png"))


def test_a_draft_block_may_be_declared_and_absent(tmp_path):
    assert read_gguf(Q8_0).metadata["qwen35.block_count"] == 5
    assert np.array_equal(
        logits(rewrite(Q8_0, tmp_path / "a.gguf", keep=lambda name: "blk.4." not in name)), logits(Q8_0)
    )


def test_a_type_without_a_form_of_its_own_loads(tmp_path):
    path = rewrite(Q8_0, tmp_path / "a.gguf", convert=lambda name: Kind.TQ2_0 if "ffn_" in name else None)
    assert np.array_equal(logits(path)[-1].argmax(), logits(path, dtype="float32")[-1].argmax())


def test_experts_may_keep_gate_and_up_in_one_tensor(tmp_path):
    tensors = read_gguf(ODD).tensors
    halves = {
        n: [tensors[f"blk.{n}.ffn_{x}_exps.weight"].floats().reshape(4, 32, 64) for x in ("gate", "up")]
        for n in range(4)
    }
    fused = [(f"blk.{n}.ffn_gate_up_exps.weight", np.concatenate(pair, 1)) for n, pair in halves.items()]
    path = rewrite(
        ODD, tmp_path / "a.gguf", keep=lambda name: "gate_exps" not in name and "up_exps" not in name, extra=fused
    )
    np.testing.assert_allclose(logits(path), logits(ODD), atol=2e-3)


def test_the_mmproj_is_paired_by_width(tmp_path):
    for path in (Q8_0, MMPROJ, ODD_MMPROJ):
        shutil.copy(path, tmp_path)
    assert locate(str(tmp_path)).mmproj.path.name == MMPROJ.name
    with pytest.raises(LoadError, match=r"width of 64.*width of 256"):
        load(Q8_0, mmproj=ODD_MMPROJ)
    with pytest.raises(LoadError, match=r"not a Qwen3\.5 mmproj"):
        load(Q8_0, mmproj=Q8_0)


def test_mmprojs_of_one_width_go_by_name_then_precision_or_ask(tmp_path):
    model = rewrite(Q8_0, tmp_path / "model.gguf", {"general.name": "Small"})
    rewrite(MMPROJ, tmp_path / "a.gguf", {"general.name": "Large"})
    assert "a.gguf was made for a model of another name" in load(model).notes[0]
    rewrite(MMPROJ, tmp_path / "b.gguf", {"general.name": "Huge"})
    with pytest.raises(LoadError, match=r"a\.gguf, b\.gguf.*--mmproj"):
        locate(str(model))
    rewrite(MMPROJ, tmp_path / "c.gguf", {"general.name": "small", "general.file_type": 0})
    rewrite(MMPROJ, tmp_path / "d.gguf", {"general.name": "small"})
    assert locate(str(model)).mmproj.path.name == "d.gguf"


def test_without_an_mmproj_text_works_and_media_is_an_error():
    loaded = load(TOY / "gguf/toy-BF16-00002-of-00002.gguf")
    assert loaded.name == "toy-BF16"
    with pytest.raises(RequestError, match="mmproj"):
        loaded.prompts.build(Request([user(MEDIA / "red-top.png")]), 1000)


def test_sampling_hints_come_from_the_files(tmp_path, folder):
    hinted = rewrite(Q8_0, tmp_path / "a.gguf", {"general.sampling.temp": 0.25})
    sampling = load(hinted).sampling  # they are for the mode that the template takes unasked
    assert (sampling.thinking.temperature, sampling.plain.temperature) == (0.25, 0.7)
    assert load(hinted, template="qwen3_5_nothink").sampling.plain.temperature == 0.25
    (folder / "generation_config.json").write_text('{"top_k": 3, "eos_token_id": [5, 6]}')
    loaded = load(folder)
    assert loaded.sampling.thinking.top_k == 3
    assert loaded.end_ids == {5, 6, *loaded.prompts.tokenizer.encode("<|im_end|><|endoftext|>")}


def test_shards(folder):
    shard(folder)
    assert np.array_equal(logits(folder), logits(TOY / "model"))
    (folder / "model-00002-of-00002.safetensors").unlink()
    with pytest.raises(LoadError, match=r"model-00002-of-00002\.safetensors is missing"):
        load(folder)


def test_a_text_only_save_with_no_template(folder):
    tensors = load_file(folder / "model.safetensors")
    save_file(
        {k.replace("language_model.", ""): v for k, v in tensors.items() if "visual" not in k},
        folder / "model.safetensors",
    )
    edit(folder / "config.json", lambda config: config["text_config"])
    (folder / "chat_template.jinja").unlink()
    assert load(folder).prompts.processor is None
    assert np.array_equal(logits(folder), logits(TOY / "model"))


def test_settings_as_windows_saves_them(folder):
    template = (folder / "chat_template.jinja").read_text()
    for name in ("config.json", "chat_template.jinja"):
        (folder / name).write_text((folder / name).read_text(), encoding="utf-8-sig", newline="\r\n")
    assert load(folder).prompts.template.source == template
    (folder / "chat_template.jinja").unlink()
    edit(folder / "tokenizer_config.json", lambda config: config | {"chat_template": "mine"})
    assert load(folder / "model.safetensors").prompts.template.source == "mine"


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: cut(folder / "model.safetensors"), "model.safetensors is cut off"),
        (lambda folder: cut(folder / "config.json"), "config.json is not a valid JSON"),
        (lambda folder: (folder / "tokenizer.json").unlink(), "tokenizer.json is missing"),
        (lambda folder: (folder / "model.safetensors").unlink(), "no .safetensors file"),
        (lambda folder: (folder / "config.json").unlink(), "holds no model"),
        (text_setting(intermediate_size=512), "is 256 by 256 where the settings say 512 by 256"),
        (text_setting(layer_types=["full_attention"]), "lacks the tensor layers.0.self_attn"),
        (text_setting(head_dim=0), "cannot use .head_dim"),
        (
            lambda folder: edit(folder / "config.json", lambda c: c | {"quantization_config": {"quant_method": "awq"}}),
            "stored in AWQ",
        ),
        (lambda folder: edit(folder / "config.json", lambda c: c | {"model_type": "wombat"}), "architecture wombat"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_folder(folder, damage, message):
    damage(folder)
    with pytest.raises(LoadError, match=message) as raised:
        load(folder)
    assert "\n" not in str(raised.value)


@pytest.mark.parametrize("share", [0, 0.001, 0.5, 0.999])
@pytest.mark.parametrize("source", [Q8_0, MMPROJ], ids=["model", "mmproj"])
def test_a_cut_off_gguf(tmp_path, source, share):
    for path in (Q8_0, MMPROJ):
        shutil.copy(path, tmp_path)
    cut(tmp_path / source.name, share)
    with pytest.raises(LoadError, match=f"{source.name} is .*download it again"):
        load(tmp_path / Q8_0.name)


def test_files_that_are_no_model(tmp_path):
    shutil.copy(TOY / "gguf/toy-BF16-00001-of-00002.gguf", tmp_path)
    for name, message in [
        (tmp_path / "toy-BF16-00001-of-00002.gguf", "toy-BF16-00002-of-00002.gguf is missing"),
        (MMPROJ, "not a model .mmproj"),
        (
            rewrite(MMPROJ, tmp_path / "i.gguf", {"general.architecture": "", "general.type": "imatrix"}),
            "not a model .imatrix",
        ),
        (rewrite(Q8_0, tmp_path / "w.gguf", {"general.architecture": "wombat"}), "architecture wombat"),
        (TOY / "gguf", "several models"),
        ("models/nothing.gguf", "There is no file"),
        (MEDIA / "red-top.png", "is not a model"),
    ]:
        with pytest.raises(LoadError, match=message):
            load(name)


def test_too_little_memory(monkeypatch):
    monkeypatch.setattr(placement, "free_bytes", lambda _: 10**8)
    with pytest.raises(LoadError, match=r"needs 50\d MB of memory and 100 MB is free: close other programs"):
        load("demo")


def test_auto_takes_a_gpu_only_if_the_model_fits(monkeypatch):
    monkeypatch.setattr(placement, "gpu", lambda: "cuda")
    monkeypatch.setattr(placement, "free_bytes", lambda device: 8e9)
    assert placement.place("m", "auto", lambda _: 10**9) == placement.Placement("cuda")
    chosen = placement.place("m", "auto", lambda device: 2 * 10**9 if device == "cpu" else 7 * 10**9)
    assert chosen == placement.Placement(
        placement.CPU, ("m needs 8.5 GB of GPU memory and 8.0 GB is free, so it runs on the CPU.",)
    )
    with pytest.raises(LoadError, match="GPU memory"):
        placement.place("m", "cuda", lambda _: 10**10)
    with pytest.raises(LoadError, match="no cuda:9 device"):
        placement.place("m", "cuda:9", lambda _: 1)


def test_quantizing_at_load_saves_memory():
    def size(**settings):
        steps = load(TOY / "model", **settings).model.forward.graph.steps
        matrix = next(step.arguments["matrix"] for step in steps if step.module.endswith("out_proj."))
        return matrix.runs[0].tiles.nbytes * 8 / 256**2

    assert (size(), size(pack=8), size(pack=4)) == (16, 8.5, 5)


def test_serving_a_gguf_on_a_cpu_imports_neither_torch_nor_transformers(loaded):
    """The fixture has had the kernels checked. The image needs scaling."""
    code = f"""
import sys, httpx2, base64, pathlib, core.engine.manager, core.system.settings as settings, ui.server
host = core.engine.manager.ModelManager(settings.ModelSettings(model="demo", device="auto"))
host.load()
data = pathlib.Path({str(MEDIA / "blue-left-large.jpg")!r}).read_bytes()
image = "data:image/jpeg;base64," + base64.b64encode(data).decode()
parts = [dict(type="image_url", image_url=dict(url=image)), dict(type="text", text="Describe the picture.")]
with ui.server.serving(host, settings.ServerSettings(no_browser=True, port={free_port()})) as (address, _):
    body = dict(messages=[dict(role="user", content=parts)])
    reply = httpx2.post(address + "v1/chat/completions", json=body, timeout=60)
    page = httpx2.get(address, timeout=60)
    print("blue" in reply.text, httpx2.get(address + "props").json()["backend"], page.status_code)
host.close()
print(sorted(sys.modules.keys() & ["torch", "transformers"]))
"""
    if placement.gpu():
        pytest.skip("needs a machine without a GPU")
    lines = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout.splitlines()
    assert lines[-2:] == ["True cpu 200", "[]"]
