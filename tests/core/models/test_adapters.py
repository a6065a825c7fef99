"""LoRA adapters, held to PEFT's own logits."""

import json
import shutil
from contextlib import closing

import numpy as np
import pytest
import torch
import transformers

import core
from core import LoadError, RequestError, Returns, Setup, Stopping
from tests.support import reference
from tests.support.random_models import fresh, trained
from tests.support.toy import MEDIA, TOY, asking

PARTS = [MEDIA / "red-top.png", "Describe the picture."]
pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")
LINEARS = r".*(_proj(_qkv|_[zab])?|shared_expert_gate|lm_head|blocks\.0\.attn\.qkv|linear_fc2)"


@pytest.fixture(scope="module")
def adapters(tmp_path_factory):
    """Their folders, and PEFT's last logits with each."""
    folder, found = tmp_path_factory.mktemp("adapters"), {}
    configs = {
        "wide": ("odd", {"r": 4, "lora_alpha": 4, "target_modules": LINEARS, "exclude_modules": ["experts"]}),
        "narrow": (
            "odd",
            {"r": 3, "use_rslora": True, "target_modules": ["in_proj_z", "v_proj"], "alpha_pattern": {"v_proj": 1}},
        ),
        "tied": ("model", {"r": 2, "target_modules": ["lm_head", "o_proj"]}),
    }
    for name, (base, config) in configs.items():
        with torch.inference_mode():
            found[name] = trained(fresh(base), folder / name, **config)(**reference.inputs(TOY / base, PARTS)).logits[
                0, -1
            ]
    return folder, found


def started(engine, **setup):
    return engine.stream(
        asking(*PARTS, setup=Setup(**setup), stopping=Stopping(max_tokens=1), returns=Returns(return_logits=True))
    )


def logits(stream):
    return stream.result().tokens[0].vectors["logits"]


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 2e-3), ("auto", 0.05)])
@pytest.mark.parametrize("path", ["odd", "odd-gguf"])
def test_each_request_gets_its_own_adapter_in_one_batch(adapters, path, dtype, tolerance):
    folder, expected = adapters
    expected = {None: reference.logits(TOY / "odd", PARTS)[-1], "wide": expected["wide"], "slim": expected["narrow"]}
    with closing(
        core.load(str(TOY / path), dtype=dtype, lora=[str(folder / "wide"), f"slim={folder / 'narrow'}"])
    ) as engine:
        for _ in ("cold", "cached"):
            streams = {name: started(engine, adapter_name=name) for name in expected}
            for name, stream in streams.items():
                np.testing.assert_allclose(logits(stream), expected[name][:808], atol=tolerance)
        assert all(stream.result().finished.usage.cached_tokens for stream in streams.values())
    assert min(np.abs(expected[None] - np.asarray(expected[name])).max() for name in ("wide", "slim")) > 0.2


def test_a_tied_head_is_adapted_and_scales_add_up(adapters):
    folder, expected = adapters
    with closing(
        core.load(str(TOY / "model"), dtype="float32", lora=[f"{name}={folder / 'tied'}" for name in "ab"])
    ) as engine:
        shares = [{"id": 0, "scale": 0.25}, {"id": 1, "scale": 0.75}]
        np.testing.assert_allclose(logits(started(engine, lora=shares)), expected["tied"][:808], atol=2e-3)
        for setup, message in (({"adapter_name": "c"}, "use one of a, b"), ({"lora": [{"id": 2}]}, "no adapter 2")):
            with pytest.raises(RequestError, match=message):
                started(engine, **setup)


@torch.inference_mode()
def test_another_architecture_takes_adapters_beams_and_hidden_states_too(tmp_path):
    config = transformers.GraniteConfig(
        vocab_size=808,
        hidden_size=32,
        intermediate_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        num_key_value_heads=2,
        initializer_range=0.3,
    )
    base = transformers.GraniteForCausalLM(config)
    base.save_pretrained(tmp_path / "base")
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        shutil.copy(TOY / "model" / name, tmp_path / "base")
    prompt = torch.tensor([[5, 6, 7]])
    plain = base(prompt, output_hidden_states=True)
    searched = base.generate(prompt, num_beams=3, max_new_tokens=4, length_penalty=0.0, eos_token_id=[2, 789])[0, 3:]
    adapted = trained(base, tmp_path / "lora", r=2, target_modules="all-linear")(prompt)
    with closing(core.load(str(tmp_path / "base"), lora=[str(tmp_path / "lora")])) as engine:

        def tokens(most, **settings):
            returns = Returns(return_logits=True, return_hidden_states=True)
            return (
                engine.stream(
                    core.Request(raw=[5, 6, 7], stopping=Stopping(max_tokens=most), returns=returns, **settings)
                )
                .result()
                .tokens
            )

        np.testing.assert_allclose(
            tokens(1, setup=Setup(adapter_name="lora"))[0].vectors["logits"], adapted.logits[0, -1], atol=1e-4
        )
        np.testing.assert_allclose(tokens(1)[0].vectors["hidden_states"], plain.hidden_states[-1][0, -1], atol=1e-4)
        assert [token.id for token in tokens(4, choices=core.Choices(num_beams=3))] == searched.tolist()


def test_an_adapter_that_cannot_be_used_is_refused_at_start(adapters, tmp_path):
    folder, _ = adapters
    dora = shutil.copytree(folder / "tied", tmp_path / "dora")
    (dora / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "use_dora": True}))
    for given, message in (
        ([folder / "wide"], "use the model that it was trained on"),
        ([tmp_path], "is no PEFT adapter"),
        ([dora], "use_dora"),
        ([folder / "tied"] * 2, "Two adapters are called tied"),
    ):
        with pytest.raises(LoadError, match=message):
            core.load("demo", lora=list(map(str, given)))
