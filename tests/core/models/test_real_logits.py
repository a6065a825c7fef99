"""Real checkpoints on our layers, held to transformers in float32."""

import gc

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

from core import Detail
from core.engine.choice import STAND_IN, THINKER
from core.prompt.gguf_tokenizer import read_tokenizer
from core.prompt.tokenizer import Tokenizer
from core.system.paths import ASSETS
from core.weights.gguf_file import read_gguf
from tests.support import random_models, reference
from tests.support.models import SMOLLM, downloaded, fetched
from tests.support.reference import our_logits, pixels_of
from tests.support.toy import MEDIA, asking
from ui.chat.page import FOLDER

pytestmark = pytest.mark.real
QWEN, QWEN_GGUF = "Qwen/Qwen3.5-0.8B", "unsloth/Qwen3.5-0.8B-GGUF:Q8_0"
QUESTION = "The lighthouse keeper counted 1,204 ships in 1987. Explain in a few sentences why the sky is blue."
SCRIPTS = [
    "Größe café e\u0301 naïve İstanbul ǅ",
    "Привет, мир! Γειά σου. שָׁלוֹם مَرْحَبًا",
    "你好，世界。こんにちは 안녕하세요 สวัสดีครับ नमस्ते दुनिया",
    "👩‍👩‍👧 🇳🇴 ½ ٣٤٥ 1234567 3.14e-10 I'M they'LL\r\n\r\n\t  end  ",
    *(path.read_text(encoding="utf-8") for path in (ASSETS / "page/chats.js", ASSETS.parent / "core/weights/hub.py")),
]


@pytest.fixture(autouse=True)
def freed():
    yield
    reference.model.cache_clear()
    gc.collect()


def check(name, parts, theirs_for):
    """In float32, on the kernels, and quantized. One model at a time is in memory."""
    found = {}
    for label, settings in {"float32": {"dtype": "float32"}, "kernels": {}, "quantized": {"pack": 8}}.items():
        loaded = downloaded(name, **settings)
        assert loaded.runtime != "transformers"
        prompt = loaded.prompts.build(asking(*parts, detail=Detail(video_max_frames=4).over(loaded.detail)), 8000)
        found[label] = our_logits(loaded.model, prompt, 192)[-30:]
        pixels = {"pixel_values": pixels_of(loaded, prompt)[None]} if name == STAND_IN else {}
        del loaded
        gc.collect()
    with torch.inference_mode():
        theirs = theirs_for(torch.tensor([prompt.tokens]), pixels)[-30:]
    assert np.abs(found["float32"] - theirs[:, : found["float32"].shape[1]]).max() < 0.02
    assert reference.divergence(found["kernels"], theirs) < 1e-3
    assert reference.divergence(found["quantized"], theirs) < 0.02


@pytest.mark.parametrize("name", [SMOLLM, THINKER])
def test_a_text_model(name):
    def theirs(tokens, _):
        path = fetched(name).weights.path
        own = transformers.AutoTokenizer.from_pretrained(path)
        text = own.apply_chat_template(
            [{"role": "user", "content": QUESTION}], add_generation_prompt=True, tokenize=False
        )
        assert transformers.PreTrainedTokenizerFast.from_pretrained(path).encode(text) == tokens[0].tolist()
        return transformers.AutoModelForCausalLM.from_pretrained(path, dtype=torch.float32)(tokens).logits[0].numpy()

    check(name, [QUESTION], theirs)


def test_smolvlm_on_a_photograph_and_a_clip():
    def theirs(tokens, pixels):
        return reference.model(fetched(STAND_IN).weights.path)(tokens, **pixels).logits[0].numpy()

    check(STAND_IN, [FOLDER / "coffee.jpg", FOLDER / "sunrise.mp4", QUESTION], theirs)


@pytest.mark.parametrize("media", [[], [MEDIA / "red-top.png"]], ids=["text", "picture"])
def test_qwen35(media):
    def theirs(tokens, _):
        path = fetched(QWEN).weights.path
        assert reference.inputs(path, [*media, QUESTION])["input_ids"].tolist() == tokens.tolist()
        return reference.logits(path, [*media, QUESTION])

    check(QWEN, [*media, QUESTION], theirs)


def test_qwen35_on_a_clip_and_from_its_published_gguf():
    parts, path = [MEDIA / "blue-up.mp4", QUESTION], fetched(QWEN).weights.path
    theirs = reference.logits(path, parts)[-30:]
    for name, most in ((QWEN, 1e-3), (QWEN_GGUF, 0.02)):
        loaded = downloaded(name)
        prompt = loaded.prompts.build(asking(*parts, detail=loaded.detail), 8000)
        assert reference.divergence(our_logits(loaded.model, prompt, 192)[-30:], theirs) < most


@pytest.mark.parametrize(
    ("name", "scheme"), [(SMOLLM, "smollm"), (STAND_IN, "smollm"), (THINKER, "smaug-bpe"), (QWEN, "qwen35")]
)
def test_a_gguf_tokenizer_gives_the_checkpoints_ids(name, scheme, tmp_path):
    folder = fetched(name).weights.path
    path = random_models.write(tmp_path / "a.gguf", "llama", random_models.vocabulary(folder, scheme), {})
    ours = Tokenizer(read_tokenizer(read_gguf(path)))
    theirs = transformers.PreTrainedTokenizerFast(tokenizer_file=str(folder / "tokenizer.json"))

    @given(st.lists(st.one_of(st.text(), st.text(" \n\t'sd1a.("))).map("".join))
    def agree(text):
        assert ours.encode(text.replace("\ufdd0", "")) == theirs.encode(text.replace("\ufdd0", ""))

    agree()
    assert [ours.encode(text) for text in SCRIPTS] == [theirs.encode(text) for text in SCRIPTS]
