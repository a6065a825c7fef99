"""Whole models on the GPU kernels: against transformers, and with the toy's known answers."""

from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import transformers

from core import Detail
from core.engine.local import LocalEngine
from core.kernels.cpu.backend import CpuBackend
from core.kernels.reference import TorchBackend
from core.kernels.state import to_numpy
from core.media.sizing import CPU_DETAIL
from core.models.base import Chunk, Run
from core.models.families.whisper import Whisper
from core.system.settings import ModelSettings
from core.weights.folder import Folder
from tests.support import random_models, reference
from tests.support.models import built, load_once, prompt_of
from tests.support.operations import ON_GPU, normal
from tests.support.toy import ANSWERS, MEDIA, MMPROJ, TOY, request_for
from tests.support.whole_models import MODELS, SEEING

pytestmark = [pytest.mark.triton, pytest.mark.usefixtures("large_tiles")]
PARTS = [MEDIA / "red-top.png", "Describe the picture."]
WHISPER = {"layers": 1, "attention_heads": 2, "ffn_dim": 96}
Q4_K_M = TOY / "gguf/toy-Q4_K_M.gguf"


@pytest.mark.parametrize("chunk", [10**6, 5, 1] if ON_GPU else [10**6])
@pytest.mark.parametrize("name", ["model", "odd"])
def test_logits_match_transformers(kernels, name, chunk):
    ours = reference.our_logits(built(kernels, TOY / name), prompt_of(TOY / name, PARTS), chunk)
    assert reference.divergence(ours, reference.logits(TOY / name, PARTS)) < 1e-5


def test_the_toy_gives_its_known_answers(kernels):
    """All at once, with drafts. The interpreter takes a second for each step, so it gets the shortest of each kind."""
    rows = sorted(ANSWERS, key=lambda row: len(row["reasoning"] + row["answer"]))
    if not ON_GPU:
        rows = [next(row for row in rows if kind in row) for kind in ("question", "image", "video")]
    loaded = replace(load_once(Q4_K_M, mmproj=MMPROJ), model=built(kernels, Q4_K_M, MMPROJ), identity="gpu")
    with closing(LocalEngine(loaded, ModelSettings())) as engine:
        replies = [stream.result() for stream in [engine.stream(request_for(row)) for row in rows]]
    assert [(reply.reasoning, reply.answer) for reply in replies] == [(row["reasoning"], row["answer"]) for row in rows]


@pytest.mark.parametrize("name", ["model", "odd"])
def test_going_back_in_a_batch_equals_never_having_read(kernels, name):
    """On a GPU, the later rounds replay a graph for states that it has not met."""
    model = built(kernels, TOY / name)
    for first in range(3 if ON_GPU else 1):
        plain, rewound, bystander = (model.new_state() for _ in range(3))
        model.step([Run(Chunk(range(first, 12)), plain), Run(Chunk(range(first, 10)), rewound)])
        model.step([Run(Chunk([4]), bystander), Run(Chunk([10, 11, 9, 9]), rewound, rewindable=True)])
        restored = model.restore({key: to_numpy(tensor) for key, tensor in model.save(rewound, back=2).items()})
        model.rewind(rewound, 2)
        expected, *others = model.step([Run(Chunk([7, 8]), state) for state in (plain, rewound, restored)])
        assert max(reference.divergence(other.logits, expected.logits) for other in others) < 1e-5


def test_a_model_split_between_cpu_and_gpu_matches(kernels):
    model = built(
        kernels, TOY / "odd", offloaded=dict.fromkeys(["embed_tokens.", "layers.0.", "layers.1."], CpuBackend())
    )
    states = [state.save(0) for state in model.forward.new_states().values()]
    assert [isinstance(next(iter(state.values())), np.ndarray) for state in states] == [True, True, False, False]
    ours = reference.our_logits(model, prompt_of(TOY / "odd", PARTS))
    assert np.isfinite(ours).all()
    assert reference.divergence(ours, reference.logits(TOY / "odd", PARTS)) < 1e-5


def test_gemma_3_matches_past_its_window_and_over_an_image(kernels, tmp_path):
    random_models.gemma3(tmp_path)
    prompt = prompt_of(tmp_path, ["Count to 40. " * 8, *PARTS])
    ours, exact = (reference.our_logits(built(backend, tmp_path), prompt) for backend in (kernels, TorchBackend()))
    assert reference.divergence(ours, exact) < 1e-5


@pytest.mark.parametrize("name", ["Gemma 4 E2B", "Gemma 4 26B", "gpt-oss", "Ministral 3", "Qwen4 with experts"])
def test_the_other_families_match(kernels, name, tmp_path):
    MODELS[name](tmp_path)
    prompt = prompt_of(
        tmp_path, ["Count to 40. " * 10, *(PARTS if name in SEEING else ())], Detail(picture_tokens=12).over(CPU_DETAIL)
    )
    ours, exact = (reference.our_logits(built(backend, tmp_path), prompt) for backend in (kernels, TorchBackend()))
    each = [reference.divergence(*rows) for rows in zip(ours[:, None], exact[:, None], strict=True)]
    assert np.median(each) < 1e-4 and np.mean(each) < 1e-2  # rounding turns a few near ties between random experts


def test_whisper_matches(kernels, tmp_path):
    layers = {f"{half}_{name}": size for half in ("encoder", "decoder") for name, size in WHISPER.items()}
    config = transformers.WhisperConfig(d_model=64, vocab_size=96, pad_token_id=0, **layers)
    random_models.randomised(transformers.WhisperForConditionalGeneration(config)).save_pretrained(tmp_path)
    results = []
    for backend in (kernels, TorchBackend()):
        model = Whisper(Folder(tmp_path), backend, quantized=False)
        heard = model.encode(normal(16_000), seconds=1)
        results.append(np.array([model.step(token, heard) for token in (3, 7)]))
    assert reference.divergence(*results) < 1e-5
