"""Whole models on MLX: against the reference and mlx-lm, and what a decoding step may cost."""

import io
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import numpy as np
import pytest

import core
from core import Detail, Stopping
from core.kernels.reference import TorchBackend
from core.kernels.state import to_numpy
from core.media.sizing import CPU_DETAIL
from core.models.base import Chunk, Run
from core.sampling.sampler import Wanted
from tests.support import random_models, reference
from tests.support.models import SMOLLM, built, edit, fetched, load, load_once, prompt_of
from tests.support.toy import ANSWERS, MEDIA, MMPROJ, TOY, asking, request_for
from tests.support.whole_models import MODELS, SEEING, in_mxfp4
from ui.chat.page import FOLDER

pytestmark = pytest.mark.mlx
PARTS = [MEDIA / "red-top.png", "Describe the picture."]
SIGHTED = SEEING | {"Gemma 3": random_models.gemma3, "SmolVLM": random_models.smolvlm}
EVERY = MODELS | SIGHTED
for variant, (model_type, settings) in random_models.VARIANTS.items():
    EVERY[variant] = partial(random_models.text_model, model_type=model_type, **settings)
WANTED = Wanted(20, np.empty(0, np.int64))


@pytest.mark.parametrize("chunk", [10**6, 5])
@pytest.mark.parametrize("name", ["model", "odd"])
def test_logits_match_transformers(kernels, name, chunk):
    ours = reference.our_logits(built(kernels, TOY / name), prompt_of(TOY / name, PARTS), chunk)
    assert reference.divergence(ours, reference.logits(TOY / name, PARTS)) < 1e-6


@pytest.mark.parametrize("name", EVERY)
def test_every_family_matches(kernels, name, tmp_path):
    EVERY[name](tmp_path)
    parts = ["Count to 40. " * 10, *([FOLDER / "cat.jpg", "And?"] if name in SIGHTED else ())]
    prompt = prompt_of(tmp_path, parts, Detail(picture_tokens=48).over(CPU_DETAIL))
    ours, exact = (reference.our_logits(built(own, tmp_path), prompt, 23) for own in (kernels, TorchBackend()))
    assert reference.divergence(ours, exact) < 1e-5


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_sixteen_bits_stay_sixteen_and_close(kernels, dtype):
    backend = type(kernels)(dtype)
    model = built(backend, TOY / "model")
    ours = reference.our_logits(model, prompt_of(TOY / "model", PARTS))
    assert reference.divergence(ours, reference.logits(TOY / "model", PARTS)) < 0.01
    model.step([Run(Chunk([1, 2]), state := model.new_state())])
    assert state.hidden.dtype == backend.dtype


def test_the_toy_gives_its_known_answers_and_again_from_the_disks_cache(mx):
    """All at once, with drafts."""
    for is_again in (False, True):
        with closing(core.load(str(TOY / "gguf/toy-Q4_K_M.gguf"), mmproj=MMPROJ, device="mlx")) as engine:
            rows = ANSWERS[:: 3 if is_again else 1]
            replies = [stream.result() for stream in [engine.stream(request_for(row)) for row in rows]]
            replies.append(alone := engine.stream(request_for(rows[0])).result())
        assert (engine.info.backend, alone.finished.usage.accepted_tokens > 0) == ("mlx", True)
        assert [(own.reasoning, own.answer) for own in replies[:-1]] == [(r["reasoning"], r["answer"]) for r in rows]
    assert all(reply.finished.usage.cached_tokens for reply in replies)


def test_an_adapter_matches(mx, tmp_path):
    random_models.trained(random_models.fresh("odd"), tmp_path, r=4, target_modules=["q_proj", "down_proj"])
    models = [load(TOY / "odd", lora=[str(tmp_path)], **own) for own in ({"device": "mlx"}, {"dtype": "float32"})]
    prompt = prompt_of(TOY / "odd", ["Hello"])
    ours, exact = (reference.our_logits(own.adapters.model((1.0,)), prompt) for own in models)
    plain = reference.our_logits(models[0].model, prompt)
    assert reference.divergence(ours, exact) < 1e-6 < reference.divergence(plain, exact)


@pytest.mark.parametrize("name", ["model", "odd"])
def test_going_back_in_a_batch_equals_never_having_read(kernels, name):
    """The model is loaded by a thread that has ended."""
    with ThreadPoolExecutor(1) as loader:
        model = loader.submit(built, kernels, TOY / name).result()
    plain, rewound, bystander = (model.new_state() for _ in range(3))
    model.step([Run(Chunk(range(12)), plain), Run(Chunk(range(10)), rewound)])
    model.step([Run(Chunk([4]), bystander), Run(Chunk([10, 11, 9, 9]), rewound, rewindable=True)])
    saved = model.save(rewound, back=2)
    model.rewind(rewound, 2)
    states = [plain, rewound, model.restore(saved), model.restore({key: to_numpy(x) for key, x in saved.items()})]
    expected, *others = model.step([Run(Chunk([7, 8]), state) for state in states])
    others += model.step([Run(Chunk([7, 8]), model.restore(saved))])
    assert max(reference.divergence(other.logits, expected.logits) for other in others) < 1e-6


# mlx-lm's checkpoints


def as_published(name, folder):
    """mlx-lm reads some settings only where older versions of transformers wrote them."""
    if name not in EVERY:
        return TOY / "model"
    EVERY[name](source := folder / "source")
    if name == "gpt-oss":
        in_mxfp4(source)

    def older(config):
        text = config.get("text_config", config)
        rope = text["rope_parameters"]
        text |= {"rope_theta": rope.get("rope_theta", 1e6), "rope_scaling": rope if "factor" in rope else None}
        if name == "Gemma 3":
            text["rope_scaling"] = rope["full_attention"]
        if overrides := [*text.get("per_layer_config", {}).values()]:
            text |= {"global_head_dim": overrides[0]["head_dim"], "num_global_key_value_heads": 1}
        text.setdefault("num_experts", text.get("num_local_experts"))
        text["tie_word_embeddings"] = config["tie_word_embeddings"]
        return config | {"vocab_size": text["vocab_size"]}

    edit(source / "config.json", older)
    return source


def converted(source, target, **settings):
    mlx_lm = pytest.importorskip("mlx_lm")
    mlx_lm.convert(str(source), str(target), **{"quantize": True, "q_bits": 4, "q_group_size": 32} | settings)
    model, tokenizer = mlx_lm.load(str(target))
    model.set_dtype(mlx_lm.utils.mx.float32)  # on a CPU, MLX would also sum in 16 bits
    return model, tokenizer


def our_logits(folder, tokens, **settings):
    model = load_once(folder, template="qwen3_5", **settings).model
    return model.step([Run(Chunk(tokens), model.new_state(), len(tokens))])[0].logits


CONVERSIONS = {
    "Qwen3.5": {},
    "Qwen3.5 in 16 bits": {"quantize": False, "dtype": "bfloat16"},
    "Qwen3.5 mixed": {"quant_predicate": "mixed_3_6", "q_group_size": 64},
    "SmolLM3": {"q_bits": 6},
    "Qwen3 with experts": {"q_bits": 8},
    "Qwen3-VL": {},
    "Gemma 3": {},
    "Gemma 4 26B": {"q_bits": 5},
    "Ministral 3": {},
    "gpt-oss": {"q_mode": "mxfp4"},
}


@pytest.mark.parametrize("name", CONVERSIONS)
def test_what_mlx_lm_converts_gives_its_logits_on_every_backend(mx, name, tmp_path):
    theirs, _ = converted(as_published(name, tmp_path), folder := tmp_path / "mlx", **CONVERSIONS[name])
    tokens = list(range(5, 45))
    logits = np.array(theirs(mx.array([tokens]))[0])
    assert reference.divergence(our_logits(folder, tokens, device="mlx"), logits) < 1e-5
    assert reference.divergence(our_logits(folder, tokens, dtype="float32"), logits) < 1e-5
    # On the CPU's kernels, rounding flips this random router's choices.
    assert reference.divergence(our_logits(folder, tokens), logits) < (0.2 if name == "Gemma 4 26B" else 0.02)


def primitives(mx, *arrays):
    mx.export_to_dot(graph := io.StringIO(), *arrays)
    return Counter(re.findall(r'label ="(\w+)"', graph.getvalue()))


@pytest.mark.parametrize("name", ["SmolLM2", "Qwen3", "Qwen3 with experts", "Qwen3.5"])
def test_a_decoding_step_costs_no_more_than_mlx_lms(mx, name, tmp_path, monkeypatch):
    """It evaluates once, reads back only its candidates, copies no cache, and issues no more primitives."""
    theirs, _ = converted(as_published(name, tmp_path), tmp_path / "mlx")
    from mlx_lm.models.cache import make_prompt_cache

    mx.eval(theirs(mx.array([[1, 2, 3]]), cache=(cache := make_prompt_cache(theirs))), [own.state for own in cache])
    logits = theirs(mx.array([[4]]), cache=cache)[:, -1]
    recurrent = [own.cache for own in cache if not hasattr(own, "keys")]
    their_step = primitives(mx, mx.argmax(logits - mx.logsumexp(logits, keepdims=True), -1), recurrent)

    monkeypatch.setattr("core.kernels.mlx.backend.BEST_GROUPS", 4)  # the toy's vocabulary is small
    model = load(tmp_path / "mlx", device="mlx").model
    model.step([Run(Chunk([1, 2, 3]), state := model.new_state())])
    model.save(state)

    def addresses():
        caches = [x for own in state.layers.values() if hasattr(own, "keys") for x in (own.keys, own.values)]
        return [np.asarray(x).ctypes.data for x in caches]

    mx.synchronize()
    before, evaluated, read, evaluate = addresses(), [], [], mx.eval
    monkeypatch.setattr(mx, "eval", lambda *arrays: evaluated.append(primitives(mx, *arrays)) or evaluate(*arrays))
    for module in ("core.kernels.mlx.backend", "core.models.native"):
        monkeypatch.setattr(f"{module}.to_numpy", lambda x: read.append(x.size) or to_numpy(x))
    (output,) = model.step([Run(Chunk([4]), state, shortlist=WANTED)])
    (our_step,) = evaluated
    print(f"{name}: {our_step.total()} primitives, and mlx-lm {their_step.total()}")
    assert output.shortlists and sum(read) < 100 and addresses() == before
    assert 50 < our_step.total() <= their_step.total(), our_step - their_step


def test_smollm2_in_four_bits_writes_mlx_lms_text(mx, tmp_path):
    theirs, tokenizer = converted(fetched(SMOLLM).weights.path, folder := tmp_path / "mlx", q_group_size=64)
    from mlx_lm import generate

    question = "Why is the sky blue?"
    prompt = tokenizer.apply_chat_template([{"role": "user", "content": question}], add_generation_prompt=True)
    text = generate(theirs, tokenizer, prompt, max_tokens=40)
    with closing(core.load(str(folder), device="mlx")) as engine:
        assert engine.stream(asking(question, stopping=Stopping(max_tokens=40))).result().answer == text.strip()
    tokens = [*prompt, *tokenizer.encode(text)]
    divergence = reference.divergence(our_logits(folder, tokens), np.array(theirs(mx.array([tokens]))[0]))
    print(f"KL {divergence:.5f}: {text}")
    assert divergence < 0.01
