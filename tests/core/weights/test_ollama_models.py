"""An Ollama fine-tune: its base's weights, with layers of its own."""

import json
from contextlib import closing

import gguf
import numpy as np
import pytest

import core
from core.model_store.disk import on_disk
from tests.support.ggufs import rewrite
from tests.support.hub import pull
from tests.support.toy import Q8_0, asking

CHANGED = ("blk.0.attn_qkv.weight", "blk.3.attn_q.weight", "blk.1.ffn_down.weight")


@pytest.fixture
def tuned(tmp_path, monkeypatch):
    """Pulls the base, and gives a function that makes a fine-tune of it and returns both sources."""
    monkeypatch.setenv("OLLAMA_MODELS", str(store := tmp_path / "ollama"))
    pull(store, "library/toy/3m", model=Q8_0)

    def tuned(**layers):
        for role, content in layers.items():
            (tmp_path / role).write_bytes(content)
        pull(store, "library/mine/latest", model=Q8_0, **{role: tmp_path / role for role in layers})
        sources = {model.name: model.source for model in on_disk()}
        return sources["toy:3m"], sources["mine:latest"]

    return tuned


def logits_of(source):
    request = asking("Hello", stopping=core.Stopping(max_tokens=1), returns=core.Returns(return_logits=True))
    with closing(core.load(str(source), dtype="float32")) as engine:
        return np.array(engine.stream(request).result().tokens[0].vectors["logits"])


def test_its_system_prompt_and_parameters_apply(tuned):
    base, mine = tuned(system=b"You are Mario.", params=json.dumps({"temperature": 0.25, "stop": ["How"]}).encode())
    with closing(core.load(mine)) as engine:
        assert engine.info.name == "mine:latest" and engine.info.sampling.plain.temperature == 0.25
        assert "You are Mario." in engine.prompt_text(asking("Hello"), "")
        own = core.Request([core.Message("system", "Be brief."), core.Message("user", "Hello")])
        assert "Mario" not in engine.prompt_text(own, "")
        assert engine._intake._stopping(own).stop == ("How",)
    with closing(core.load(base)) as engine:
        assert engine.info.name == "toy:3m" and "Mario" not in engine.prompt_text(asking("Hello"), "")


def test_its_adapter_gives_the_logits_of_the_merged_model(tuned, tmp_path):
    writer = gguf.GGUFWriter(tmp_path / "lora.gguf", "qwen35")
    writer.add_type("adapter")
    writer.add_float32("adapter.lora.alpha", 8)
    merged, random = [], np.random.default_rng(0)
    for tensor in (tensor for tensor in gguf.GGUFReader(Q8_0).tensors if tensor.name in CHANGED):
        weights = gguf.dequantize(tensor.data, tensor.tensor_type)
        down, up = (random.normal(0, 0.1, shape).astype("f") for shape in ((4, weights.shape[1]), (len(weights), 4)))
        writer.add_tensor(f"{tensor.name}.lora_a", down)
        writer.add_tensor(f"{tensor.name}.lora_b", up)
        merged.append((tensor.name, weights + 2 * up @ down))
    for write in (
        writer.write_header_to_file,
        writer.write_kv_data_to_file,
        writer.write_tensors_to_file,
        writer.close,
    ):
        write()
    base, mine = tuned(adapter=(tmp_path / "lora.gguf").read_bytes())
    expected = logits_of(rewrite(Q8_0, tmp_path / "merged.gguf", keep=lambda name: name not in CHANGED, extra=merged))
    assert len(merged) == 3 and np.abs(logits_of(base) - expected).max() > 0.1
    np.testing.assert_allclose(logits_of(mine), expected, atol=1e-3)
