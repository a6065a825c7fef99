"""Each family that runs on our own code, held to transformers on random weights."""

import dataclasses
import shutil
from contextlib import closing
from functools import cache

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import core
from core import Detail, LoadError, Request, Returns, Setup, Speed, Stopping
from core.models.family import TextConfig
from core.prompt.segments import Media, Prompt, TextTokens
from core.reply.format import BareJsonCalls, JsonCalls, XmlCalls
from tests.support import random_models, reference
from tests.support.clips import write_clip
from tests.support.ggufs import converted, rewrite
from tests.support.models import edit, load
from tests.support.random_models import EXPERTS, GEMMA, LLAMA3_ROPE, VARIANTS, trained
from tests.support.reference import our_logits, pixels_of
from tests.support.toy import GREEDY, MEDIA, Q8_0, TOY, asking, user
from ui.chat.page import FOLDER

TOKENS = np.random.default_rng(0).integers(0, 780, 150).tolist()
PROMPT = Prompt("", [TextTokens(TOKENS)])
pytestmark = pytest.mark.filterwarnings("ignore:Model has `tie_word_embeddings")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    @cache
    def make(variant):
        """The model, its folder and its GGUF."""
        folder, path = tmp_path_factory.mktemp("folder"), tmp_path_factory.mktemp("gguf") / "model.gguf"
        if variant == "SmolVLM2":
            model = random_models.smolvlm(folder)
            random_models.as_mmproj(model, path.with_name("mmproj.gguf"))
        else:
            model = random_models.text_model(folder, VARIANTS[variant][0], **VARIANTS[variant][1])
        return model, folder, random_models.as_gguf(model, folder, path)

    return make


@torch.inference_mode()
def their_logits(model):
    return model(torch.tensor([TOKENS])).logits[0].numpy()


def difference(ours, theirs):
    return np.abs(ours - theirs[:, : ours.shape[1]]).max()


@pytest.mark.parametrize("form", ["safetensors", "gguf"])
@pytest.mark.parametrize("variant", VARIANTS)
def test_logits_match(made, variant, form):
    model, folder, gguf = made(variant)
    path, theirs = folder if form == "safetensors" else gguf, their_logits(model)
    exact, kernels = load(path, dtype="float32"), load(path)
    assert (exact.runtime, kernels.runtime, kernels.notes) == ("PyTorch", "Mull's kernels", ())
    assert difference(our_logits(exact.model, PROMPT, 64), theirs) < 1e-3
    assert reference.divergence(our_logits(kernels.model, PROMPT, 7), theirs) < 1e-5


@pytest.mark.real
@pytest.mark.parametrize("variant", [*VARIANTS, "SmolVLM2"])
def test_what_llama_cpps_own_converter_writes_matches(made, variant, tmp_path):
    model, folder, _ = made(variant)
    converted(folder, tmp_path / "a.gguf")
    assert difference(our_logits(load(tmp_path / "a.gguf", dtype="float32").model, PROMPT), their_logits(model)) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "settings"),
    [
        ("qwen3_moe", EXPERTS | {"norm_topk_prob": False}),
        ("smollm3", {"no_rope_layers": [0, 1, 0, 1]}),
        ("gemma3_text", GEMMA | {"query_pre_attn_scalar": 9, "sliding_window_pattern": 2}),
    ],
)
def test_settings_that_only_a_config_can_hold(tmp_path, model_type, settings):
    model = random_models.text_model(tmp_path, model_type, **settings)
    loaded = load(tmp_path, dtype="float32")
    assert loaded.runtime == "PyTorch"
    assert difference(our_logits(loaded.model, PROMPT), their_logits(model)) < 1e-3


def test_a_config_as_older_transformers_saved_it(made, tmp_path):
    model, folder, _ = made("Llama 3")
    scaling = {key: value for key, value in LLAMA3_ROPE.items() if key != "rope_theta"}
    old = {"rope_parameters": None, "rope_scaling": scaling, "rope_theta": 500.0, "head_dim": None}
    edit(shutil.copytree(folder, tmp_path / "old") / "config.json", lambda config: config | old)
    assert difference(our_logits(load(tmp_path / "old", dtype="float32").model, PROMPT), their_logits(model)) < 1e-3


@pytest.mark.parametrize(
    ("model_type", "settings", "cause"),
    [
        ("llama", {"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ("llama", {"hidden_size": 40}, "hidden_size"),
        ("llama", {"rope_parameters": {"rope_type": "dynamic", "factor": 2.0, "rope_theta": 1e4}}, "is 'dynamic'"),
        ("llama", {"sliding_window": 4096}, "sliding_window is 4096"),
        ("qwen2", {"use_sliding_window": True, "sliding_window": 8, "max_window_layers": 0}, "use_sliding_window"),
        ("gemma3_text", GEMMA | {"final_logit_softcapping": 3.0}, "final_logit_softcapping is 3.0"),
        ("qwen3_moe", EXPERTS | {"mlp_only_layers": [1]}, "mlp_only_layers is [1]"),
        ("qwen3_moe", EXPERTS | {"decoder_sparse_step": 2}, "decoder_sparse_step is 2"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_setting_that_we_do_not_implement_sends_the_model_to_transformers(tmp_path, model_type, settings, cause):
    model = random_models.text_model(tmp_path, model_type, **settings)
    loaded = load(tmp_path)
    assert loaded.runtime == "transformers" and cause in loaded.notes[0]
    assert difference(our_logits(loaded.model, PROMPT), their_logits(model)) < 1e-3


@pytest.mark.parametrize("model_type", sorted({model_type for model_type, _ in VARIANTS.values()}))
def test_transformers_knows_no_setting_that_we_have_not_weighed(model_type):
    checked = {"hidden_act", "use_sliding_window", "layer_types", "mlp_only_layers", "decoder_sparse_step"}
    derived_from = {"rope_parameters", "attention_bias", "mlp_bias", "tie_word_embeddings", "no_rope_layers"}
    only_with_those = {"sliding_window", "max_window_layers", "no_rope_layer_interval"}
    not_in_a_reply = {"initializer_range", "use_cache", "pretraining_tp", "attention_dropout", "output_router_logits"}
    not_in_a_reply |= {"router_aux_loss_coef", "pad_token_id", "bos_token_id", "eos_token_id"}
    if model_type == "gemma3_text":
        checked |= {
            "hidden_activation",
            "use_bidirectional_attention",
            "attn_logit_softcapping",
            "final_logit_softcapping",
        }
        derived_from |= {"query_pre_attn_scalar"}
    own, common = (
        {field.name for field in dataclasses.fields(kind)}
        for kind in (transformers.CONFIG_MAPPING[model_type], transformers.PreTrainedConfig)
    )
    assert own - common - TextConfig.model_fields.keys() <= checked | derived_from | only_with_those | not_in_a_reply


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"metadata": {"llama.rope.scaling.type": "longrope"}}, "sets llama.rope.scaling.type to longrope"),
        ({"metadata": {"llama.attn_logit_softcapping": 30.0}}, "sets llama.attn_logit_softcapping to 30"),
        ({"metadata": {"llama.attention.head_count_kv": 3}}, "no multiple of num_key_value_heads"),
        ({"metadata": {"llama.rope.dimension_count": 64}}, "rotary dimensions do not fit"),
        ({"extra": [("blk.0.ffn_up.scale", np.ones(1, np.float32))]}, "holds the tensor blk.0.ffn_up.scale"),
        ({"extra": [("output.bias", np.ones(832, np.float32))]}, "holds the tensor lm_head.bias"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_gguf_that_transformers_would_misread_too_is_refused(made, tmp_path, changes, message):
    with pytest.raises(LoadError, match=message):
        load(rewrite(made("SmolLM2")[2], tmp_path / "a.gguf", **changes))


def test_a_gguf_with_another_tokenizer_goes_to_transformers_unless_that_would_drop_a_tensor(made, tmp_path):
    other = {"tokenizer.ggml.pre": "falcon", "tokenizer.ggml.eos_token_id": 789, "tokenizer.ggml.bos_token_id": 790}
    loaded = load(rewrite(made("Qwen2.5")[2], tmp_path / "a.gguf", other))
    assert loaded.runtime == "transformers" and "its tokenizer is of the kind falcon" in loaded.notes[0]
    with pytest.raises(LoadError, match=r"rope_freqs\.weight, which transformers would leave out"):
        load(rewrite(made("Llama 3")[2], tmp_path / "b.gguf", other))


def test_ollamas_names_for_settings_and_a_ggufs_own_ends_of_turn_are_read(made, tmp_path):
    model, _, path = made("Qwen3 with experts")
    own = {"qwen3moe.attention.head_dim": 32, "qwen3moe.norm_top_k_prob": True}
    ends = {"tokenizer.ggml.eot_token_id": 5, "tokenizer.ggml.eom_token_id": 6, "tokenizer.ggml.suppress_tokens": [7]}
    loaded = load(rewrite(path, tmp_path / "a.gguf", own | ends), dtype="float32")
    assert difference(our_logits(loaded.model, PROMPT), their_logits(model)) < 1e-3
    assert {5, 6} <= loaded.end_ids and loaded.sampling.plain.logit_bias == {7: -1e9}


def test_yarn_stretches_qwen3_5s_context(tmp_path):
    def stretched(config):
        text = config["text_config"]
        rope = text["rope_parameters"] | {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
        return config | {"text_config": text | {"rope_parameters": rope, "max_position_embeddings": 64}}

    edit((folder := shutil.copytree(TOY / "odd", tmp_path / "model")) / "config.json", stretched)
    loaded = load(folder, dtype="float32")
    assert (loaded.backend, loaded.context) == ("pytorch", 256)
    assert difference(our_logits(loaded.model, PROMPT), their_logits(reference.model(folder))) < 1e-3


def is_tied(model):
    return model.head.graph.outputs[0].arguments["matrix"] is model.embedding


def test_a_checkpoints_unknown_tensor_refuses_it_and_a_harmless_one_does_not(made, tmp_path):
    folder = shutil.copytree(made("SmolLM2")[1], tmp_path / "model")
    tensors = {name: x.clone() for name, x in load_file(folder / "model.safetensors").items()}
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.ones(8)
    save_file(tensors, folder / "model.safetensors")
    assert is_tied(load(folder).model)
    tensors["lm_head.weight"][800] += 1
    save_file(tensors, folder / "model.safetensors")
    assert not is_tied(load(folder).model)
    save_file(tensors | {"model.layers.0.self_attn.sinks": torch.ones(4)}, folder / "model.safetensors")
    with pytest.raises(LoadError, match=r"holds the tensor layers\.0\.self_attn\.sinks"):
        load(folder)


def test_a_tokenizer_that_outgrew_its_embedding_goes_to_transformers(tmp_path):
    random_models.text_model(tmp_path, "llama", vocab_size=807)
    assert "its tokenizer is larger than its embedding" in load(tmp_path).notes[0]


@pytest.mark.parametrize(
    ("variant", "taught", "syntax"),
    [
        ("Llama 3", "", BareJsonCalls),
        ("Llama 3", "<tool_call>{}", JsonCalls),
        ("Qwen3", "<tool_call><function=f>", XmlCalls),
    ],
)
def test_a_fine_tunes_template_says_how_it_writes_calls(made, tmp_path, variant, taught, syntax):
    (tmp_path / "own.jinja").write_text(taught + random_models.TEMPLATE)
    assert type(load(made(variant)[1], template=str(tmp_path / "own.jinja")).prompts.reply_format) is syntax


def test_the_first_part_of_a_split_is_a_model_however_few_tensors_it_has(tmp_path):
    for number, keep in ((1, lambda name: "blk." not in name), (2, lambda name: "blk." in name)):
        settings = {"split.count": 2} | ({"general.type": "part"} if number == 2 else {})
        rewrite(Q8_0, tmp_path / f"toy-0000{number}-of-00002.gguf", settings, keep)
    assert load(tmp_path).name == "toy"


def completing(tokens, most=12, **settings):
    returns = Returns(return_output_ids=True, return_logits=True)
    return Request(
        sampling=GREEDY, raw=tokens, stopping=Stopping(max_tokens=most, ignore_eos=True), returns=returns, **settings
    )


def ids(reply):
    return [token.id for token in reply.tokens]


@pytest.mark.parametrize("variant", ["SmolLM3", "Qwen3 with experts", "Gemma 3, text only"])
def test_quantizing_batching_the_cache_and_drafts_change_no_token(made, variant):
    slow = Speed(cache_prompt=False, no_speculation=True)
    prompts = [TOKENS[:length] for length in (130, 40, 3)]
    with closing(core.load(str(made(variant)[1]), pack=8)) as engine:
        alone = [ids(engine.stream(completing(prompt, speed=slow)).result()) for prompt in prompts]
        together = [engine.stream(completing(prompt)) for prompt in prompts]
        assert [ids(stream.result()) for stream in together] == alone
        again = engine.stream(completing(prompts[0], speed=Speed(draft_token_ids=alone[0]))).result()
    assert ids(again) == alone[0]
    assert again.finished.usage.cached_tokens == 129 and again.finished.usage.accepted_tokens > 6


@pytest.mark.parametrize("variant", ["biased Llama", "SmolVLM2"])
@torch.inference_mode()
def test_an_adapter_gives_pefts_logits_in_both_formats(made, variant, tmp_path):
    model, folder, gguf = made(variant)
    adapted = trained(type(model).from_pretrained(folder), tmp_path, r=2, target_modules="all-linear")
    parts = [FOLDER / "cat.jpg", "Hello"] if variant == "SmolVLM2" else ["Hello"]
    loaded = load(folder)
    prompt = loaded.prompts.build(asking(*parts, detail=loaded.detail), 1000)
    inputs = {"input_ids": torch.tensor([prompt.tokens])}
    if variant == "SmolVLM2":
        inputs["pixel_values"] = pixels_of(loaded, prompt)[None]
    settings = {"setup": Setup(adapter_name="own"), "stopping": Stopping(max_tokens=1)}
    for path in (folder, gguf):
        with closing(core.load(str(path), lora=[f"own={tmp_path}"])) as engine:
            reply = engine.stream(asking(*parts, returns=Returns(return_logits=True), **settings)).result()
        ours, theirs = reply.tokens[0].vectors["logits"][None], adapted(**inputs).logits[0, -1:].numpy()
        assert difference(ours, theirs) < 0.03 < 0.3 < difference(ours, model(**inputs).logits[0, -1:].numpy())


@pytest.mark.parametrize("size", [(320, 256), (301, 100), (100, 100), (17, 90), (2, 3), (380, 3), (129, 192)])
def test_smolvlms_tiles_and_tokens_equal_the_processors(made, size, tmp_path):
    folder, parts = made("SmolVLM2")[1], ["See ", tmp_path / "a.png", "Well?"]
    Image.open(FOLDER / "cat.jpg").resize(size).save(parts[1])
    loaded, theirs = load(folder), reference.inputs(folder, parts)
    prompt = loaded.prompts.build(asking(*parts, detail=loaded.detail), 1000)
    assert prompt.tokens == theirs["input_ids"][0].tolist()
    assert (pixels_of(loaded, prompt) - theirs["pixel_values"][0]).abs().mean() < 0.005


@pytest.mark.parametrize("form", ["safetensors", "gguf", "older mmproj"])
@torch.inference_mode()
def test_smolvlms_logits_match_over_pictures_and_a_clip(made, form, tmp_path):
    model, folder, gguf = made("SmolVLM2")
    mmproj = random_models.as_mmproj(model, tmp_path / "a.gguf", swapped=True) if form == "older mmproj" else None
    exact, kernels = (
        load(folder if form == "safetensors" else gguf, mmproj=mmproj, dtype=own) for own in ("float32", "auto")
    )
    parts = [FOLDER / "cat.jpg", " and ", MEDIA / "red-left.mp4", "Well?"]
    prompt = exact.prompts.build(asking(*parts, detail=exact.detail), 1000)
    theirs = model(torch.tensor([prompt.tokens]), pixel_values=pixels_of(exact, prompt)[None]).logits[0].numpy()
    assert difference(our_logits(exact.model, prompt, 11), theirs) < 1e-3
    assert reference.divergence(our_logits(kernels.model, prompt), theirs) < 1e-5


def test_smolvlm_is_told_of_a_clip_in_its_processors_words(made, tmp_path):
    folder, clip = made("SmolVLM2")[1], write_clip(tmp_path / "a.mp4", 180)
    loaded = load(folder)
    prompt = loaded.prompts.build(asking(clip, "Well?", detail=loaded.detail), 1000)
    times = [segment.times[0] for segment in prompt.segments if isinstance(segment, Media)]
    metadata = {"fps": 30, "total_num_frames": 180, "duration": 6, "frames_indices": [round(30 * t) for t in times]}
    theirs = reference.processor(folder)(
        text="<|im_start|>user\n<video>Well?<|im_end|>\n<|im_start|>assistant\n",
        videos=[[np.zeros((len(times), 64, 64, 3), np.uint8)]],
        video_metadata=[metadata],
        do_sample_frames=False,
    )
    assert len(times) == 6 and prompt.tokens == list(theirs["input_ids"][0])


def test_smolvlm_is_held_to_the_budgets(made, tmp_path):
    loaded = load(made("SmolVLM2")[1])

    def view(path, **detail):
        return loaded.prompts.processor.view(user(path).attachments[0], Detail(**detail).over(loaded.detail))

    Image.new("RGB", (60, 60)).save(tmp_path / "small.png")
    for path, tiles in ((MEDIA / "blue-left-large.jpg", [1, 5, 10]), (tmp_path / "small.png", [1, 1, 10])):
        views = {budget: view(path, picture_tokens=budget) for budget in (10, 40, 100)}
        assert [len(own.pieces[0].inputs) for own in views.values()] == tiles
        assert all(own.tokens <= budget and not own.notes for budget, own in views.items())
    assert "it took 7" in view(tmp_path / "small.png", picture_tokens=4).notes[0]
    assert 170 < view(write_clip(tmp_path / "a.mp4", 600), video_tokens=200).tokens <= 200


def test_a_text_model_takes_no_mmproj_even_of_its_own_width(made, tmp_path):
    mmproj = shutil.copy(made("SmolVLM2")[2].with_name("mmproj.gguf"), tmp_path)
    path = shutil.copy(made("SmolLM2")[2], tmp_path)
    assert load(path).prompts.processor is None
    with pytest.raises(LoadError, match="reads no mmproj"):
        load(path, mmproj=mmproj)
    with pytest.raises(LoadError, match="is not a SmolVLM2 mmproj"):
        load(made("SmolVLM2")[2], mmproj=TOY / "odd-gguf/mmproj-odd-F32.gguf")
