"""Our Qwen3.5 against transformers'."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind
from PIL import Image

from core import Detail
from core.kernels.reference import DenseMatrix, TorchBackend
from core.models.base import Chunk, Run
from core.prompt.segments import Media
from core.weights.forms import FLOAT_KINDS
from core.weights.stored import Stored
from tests.support import reference
from tests.support.models import built, load_once, prompt_of
from tests.support.reference import our_logits
from tests.support.toy import MEDIA, MMPROJ, Q8_0, TOY

PARTS = {
    "text": ["Count to 40. " * 30],
    "picture": [MEDIA / "blue-left-large.jpg", "Describe the picture."],
    "video": [MEDIA / "blue-up.mp4", "Which way does it move?"],
    "all": ["See ", MEDIA / "green-down.webm", " and ", MEDIA / "red-top.png", MEDIA / "black-bottom.webp", "Well?"],
}


class Rounding(DenseMatrix):
    pass


class RoundingBackend(TorchBackend):
    """float32, but for what quantization itself asks: the input of a quantized matrix is rounded to Q8_0."""

    def matrix(self, *parts, **others):
        dense = super().matrix(*parts, **others)
        return dense if parts[0].kind in FLOAT_KINDS else Rounding(dense.weight, dense.bias)

    def matmul(self, x, matrix, **others):
        if isinstance(matrix, Rounding):
            x = torch.from_numpy(Stored.of(x.numpy()).converted(Kind.Q8_0).floats())
        return super().matmul(x, matrix, **others)


@pytest.mark.parametrize("chunk", [10**6, 7, 1])
@pytest.mark.parametrize("kind", PARTS)
@pytest.mark.parametrize("name", ["model", "odd"])
def test_float32_logits_match(name, kind, chunk):
    ours = our_logits(load_once(TOY / name, dtype="float32").model, prompt_of(TOY / name, PARTS[kind]), chunk)
    assert np.abs(ours - reference.logits(TOY / name, PARTS[kind])[:, : ours.shape[1]]).max() < 1e-3


@pytest.mark.parametrize(
    ("name", "path", "mmproj"),
    [("odd", TOY / "odd-gguf/odd-BF16.gguf", None), ("model", TOY / "gguf/toy-BF16-00001-of-00002.gguf", MMPROJ)],
)
def test_an_unquantized_gguf_matches_as_closely(name, path, mmproj):
    ours = our_logits(load_once(path, mmproj=mmproj, dtype="float32").model, prompt_of(TOY / name, PARTS["all"]))
    assert np.abs(ours - reference.logits(TOY / name, PARTS["all"])[:, : ours.shape[1]]).max() < 1e-3


@pytest.mark.parametrize("chunk", [10**6, 5])
@pytest.mark.parametrize(("name", "path"), [("odd", "odd"), ("odd", "odd-gguf"), ("model", "model")])
def test_the_kernels_differ_only_by_their_16_bit_keys(name, path, chunk):
    ours = our_logits(load_once(TOY / path).model, prompt_of(TOY / name, PARTS["all"]), chunk)
    assert reference.divergence(ours, reference.logits(TOY / name, PARTS["all"])) < 1e-5


@pytest.mark.parametrize(
    "path", [Q8_0, TOY / "gguf/toy-Q4_K_M.gguf", TOY / "gguf/toy-mixed.gguf"], ids=lambda p: p.stem
)
def test_quantized_kernels_stay_within_the_quantizations_own_error(path):
    prompt, exact = prompt_of(TOY / "model", PARTS["all"]), reference.logits(TOY / "model", PARTS["all"])
    rounding = built(RoundingBackend(), path, MMPROJ)
    ours, own = (our_logits(model, prompt) for model in (load_once(path, mmproj=MMPROJ).model, rounding))
    exact = exact[:, : ours.shape[1]]
    assert np.linalg.norm(own - exact) < 0.15 * np.linalg.norm(exact)
    assert np.linalg.norm(ours - exact) < 1.2 * np.linalg.norm(own - exact)


@pytest.mark.parametrize("name", ["model", "odd"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
def test_the_gpu_path_holds_in_16_bits_on_a_cpu(name, dtype):
    model = built(TorchBackend("cpu", dtype), TOY / name)
    ours = our_logits(model, prompt_of(TOY / name, PARTS["picture"]), 50)
    assert reference.divergence(ours, reference.logits(TOY / name, PARTS["picture"])) < 0.01


@pytest.mark.parametrize("size", [(320, 256), (1001, 333), (100, 100), (17, 90), (48, 80), (2, 3), (3000, 31)])
def test_pixels_equal_the_processors(size, tmp_path):
    Image.fromarray(np.random.default_rng(0).integers(0, 256, (*size[::-1], 3), np.uint8)).save(tmp_path / "noise.png")
    parts = [tmp_path / "noise.png", MEDIA / "red-left.mp4", "Well?"]
    prompt, theirs = prompt_of(TOY / "model", parts), reference.inputs(TOY / "model", parts)
    tower = load_once(TOY / "model", dtype="float32").model.visual
    picture, *pairs = (tower.patches(segment.inputs) for segment in prompt.segments if isinstance(segment, Media))
    assert prompt.tokens == theirs["input_ids"][0].tolist()
    torch.testing.assert_close(torch.from_numpy(picture), theirs["pixel_values"])
    torch.testing.assert_close(torch.from_numpy(np.concatenate(pairs)), theirs["pixel_values_videos"])


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_ragged_batch_equals_each_alone(dtype):
    model = load_once(TOY / "odd", dtype=dtype).model
    rounds = [[range(5, 40), [7], range(100, 109)], [[3], range(20), [9]]]
    together, alone = ([model.new_state() for _ in range(3)] for _ in range(2))
    for tokens in rounds:
        runs = [Run(Chunk(list(own)), state, min(len(own), 2)) for own, state in zip(tokens, together, strict=True)]
        for run, state, output in zip(runs, alone, model.step(runs), strict=True):
            np.testing.assert_allclose(output.logits, model.step([replace(run, state=state)])[0].logits, atol=2e-3)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
def test_a_snapshot_is_untouched_by_what_follows(dtype):
    model = load_once(TOY / "odd", dtype=dtype).model
    state = model.new_state()
    for chunk in reference.chunks(model, prompt_of(TOY / "odd", PARTS["picture"], Detail(picture_tokens=30)), 100):
        model.step([Run(chunk, state)])
    saved = model.save(state)
    first = model.step([Run(Chunk([5, 6]), state)])[0].logits
    model.step([Run(Chunk([8, 9, 10]), model.restore(saved))])
    last = model.step([Run(Chunk([7]), state)])[0].logits
    again = model.restore(saved)
    assert np.array_equal(model.step([Run(Chunk([5, 6]), again)])[0].logits, first)
    assert np.array_equal(model.step([Run(Chunk([7]), again)])[0].logits, last)


@pytest.mark.parametrize("dtype", ["auto", "float32"])
@pytest.mark.parametrize("name", ["model", "odd"])
def test_going_back_equals_never_having_read(name, dtype):
    model = load_once(TOY / name, dtype=dtype).model
    plain, rewound = model.new_state(), model.new_state()
    model.step([Run(Chunk(range(126)), plain)])
    model.step([Run(Chunk(range(120)), rewound)])
    model.step([Run(Chunk([*range(120, 126), 9, 9, 9, 9]), rewound, rewindable=True)])
    restored = model.restore(model.save(rewound, back=4))
    model.rewind(rewound, 4)
    states = plain, rewound, restored
    assert len({tuple(model.draft(state, 7, 3)) for state in states}) == 1
    expected, *others = (model.step([Run(Chunk([7, 8]), state)])[0].logits for state in states)
    np.testing.assert_allclose(others, [expected, expected], atol=2e-3)


@pytest.mark.parametrize("path", [TOY / "gguf/toy-mixed.gguf", TOY / "model"], ids=["mixed", "safetensors"])
def test_on_the_kernels_the_size_of_a_chunk_changes_no_bit(path):
    model, prompt = load_once(path).model, prompt_of(TOY / "model", ["Count to 40. " * 10])
    assert np.array_equal(our_logits(model, prompt, 1), our_logits(model, prompt, 23))
