"""Tiny random models of the larger families, each with the features of a published size, and with its processor."""

from functools import partial

import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

from tests.support.models import edit
from tests.support.random_models import EXPERTS, SIZES, TEMPLATE, YARN, randomised
from tests.support.toy import TOY

TOWER = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 3, "num_attention_heads": 2}


def template_with(picture):
    return TEMPLATE.replace("'<' + part.type + '>'", repr(picture))


def toy_tokenizer(*marks, **settings):
    backend = tokenizers.Tokenizer.from_file(str(TOY / "model/tokenizer.json"))
    backend.add_special_tokens(list(marks))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<|im_end|>", **settings)


def gemma_tokenizer():
    """Of SentencePiece's kind, as llama.cpp's converter demands."""
    marks = {"boi_token": "<|image>", "eoi_token": "<image|>", "image_token": "<|image|>"}
    marks |= {"boa_token": "<|audio>", "eoa_token": "<audio|>", "audio_token": "<|audio|>"}
    special = ["<pad>", "<eos>", "<bos>", "<unk>", "<|im_start|>", "<|im_end|>", "<|video|>", *marks.values()]
    pieces = [*special, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁\nCount", "▁t", "▁to"]
    merges = [("▁", "t"), ("▁t", "o")]
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({p: n for n, p in enumerate(pieces)}, merges, byte_fallback=True)
    )
    backend.normalizer = tokenizers.normalizers.Replace(" ", "▁")
    backend.decoder = tokenizers.decoders.Sequence([tokenizers.decoders.ByteFallback()])
    backend.add_special_tokens(special)
    names = {f"{name}_token": f"<{name}>" for name in ("pad", "eos", "bos", "unk")}
    marks |= {"start_token": "<|im_start|>", "stop_token": "<|im_end|>"}  # the converter looks for special ones here
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend, extra_special_tokens=marks, **names)


def saved(model, folder):
    """Buffers, such as scales and the bounds of clamps, get values that matter too."""
    model = randomised(model)
    for name, buffer in model.named_buffers():
        for ending, mean in {"_min": -1.5, "_max": 1.5, "scalar": 0.9, "std_scale": 1, "std_bias": 0}.items():
            if name.endswith(ending):
                buffer.normal_(mean, 0.1)
    for name, parameter in model.named_parameters():
        if name.endswith(("router.scale", "expert_scale", "ln_pre.weight", "patch_ln1.weight", "patch_ln2.weight")):
            parameter.data += 1
    model.save_pretrained(folder)


def gemma4(folder, text, vision=None):
    """Without a tower's settings, it is the unified model."""
    name = "Gemma4" if vision else "Gemma4Unified"
    tokenizer = gemma_tokenizer()
    parts = ["AudioFeatureExtractor", "ImageProcessor", "VideoProcessor"]
    sound, pictures, clips = (getattr(transformers, name + part)() for part in parts)
    processor = getattr(transformers, f"{name}Processor")
    processor(sound, pictures, tokenizer, clips, chat_template=template_with("<|image|>")).save_pretrained(folder)
    text = SIZES | text | {"vocab_size": len(tokenizer), "pad_token_id": 0, "eos_token_id": 1, "sliding_window": 24}
    text |= {"head_dim": 16, "global_head_dim": 32, "final_logit_softcapping": 3.0, "num_hidden_layers": 6}
    text["layer_types"] = ["sliding_attention", "sliding_attention", "full_attention"] * 2
    if vision:
        others = {
            "vision_config": TOWER | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 96} | vision
        }
    else:
        others = {
            "vision_config": {"mm_embed_dim": 48, "output_proj_dims": 48, "mm_posemb_size": 40},
            "audio_config": {},
        }
    ids = {f"{kind}_token_id": tokenizer.convert_tokens_to_ids(f"<|{kind}|>") for kind in ("image", "video", "audio")}
    config = getattr(transformers, f"{name}Config")(text_config=text, **others, **ids)
    saved(getattr(transformers, f"{name}ForConditionalGeneration")(config), folder)


def qwen3_vl(folder, name="Qwen3VL", **text):
    processor = transformers.AutoProcessor.from_pretrained(TOY / "model")
    processor.image_processor.size = {"shortest_edge": 65536, "longest_edge": 16777216}  # as published
    processor.save_pretrained(folder)
    toy = transformers.AutoConfig.from_pretrained(TOY / "model")
    rope = YARN | {"mrope_section": [6, 5, 5], "mrope_interleaved": True}
    vision = {"depth": 4, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    config = getattr(transformers, f"{name}Config")(
        text_config=SIZES | {"head_dim": 32, "rope_parameters": rope} | text,
        vision_config=vision | {"num_position_embeddings": 64, "deepstack_visual_indexes": [0, 2]},
        **{key: getattr(toy, key) for key in toy.to_dict() if key.endswith("_token_id")},
    )
    saved(getattr(transformers, f"{name}ForConditionalGeneration")(config), folder)
    tensors = load_file(folder / "model.safetensors")
    as_published = {name: x.mT.contiguous() if ".experts." in name else x for name, x in tensors.items()}
    save_file(as_published, folder / "model.safetensors")


def qwen4(folder, name="Qwen4", **text):
    """Its indexer picks 64 tokens."""
    transformers.AutoProcessor.from_pretrained(TOY / "model").save_pretrained(folder)
    toy = transformers.AutoConfig.from_pretrained(TOY / "model")
    rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5, "mrope_section": [3, 3, 2]}
    text |= {
        "linear_num_key_heads": 2,
        "linear_num_value_heads": 4,
        "linear_key_head_dim": 16,
        "linear_value_head_dim": 16,
    }
    text |= {"indexer_n_heads": 12, "indexer_head_dim": 32, "indexer_budget": 64, "hc_lowrank": 24}
    vision = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "out_hidden_size": 64}
    config = getattr(transformers, f"{name}Config")(
        text_config=SIZES | {"head_dim": 32, "rope_parameters": rope, "full_attention_interval": 2} | text,
        vision_config=vision | {"num_position_embeddings": 64},
        **{key: getattr(toy, key) for key in toy.to_dict() if key.endswith("_token_id")},
    )
    saved(getattr(transformers, f"{name}ForConditionalGeneration")(config), folder)


def ministral(folder):
    tokenizer = toy_tokenizer("[IMG]", "[IMG_BREAK]", "[IMG_END]", "[TOOL_CALLS]")
    pictures = transformers.PixtralImageProcessor(size={"longest_edge": 224}, patch_size=14)
    transformers.PixtralProcessor(pictures, tokenizer, 14, 2, template_with("[IMG]")).save_pretrained(folder)
    rope = YARN | {
        "beta_fast": 32.0,
        "beta_slow": 1.0,
        "mscale": 1.0,
        "mscale_all_dim": 1.0,
        "llama_4_scaling_beta": 0.3,
    }
    config = transformers.Mistral3Config(
        text_config=SIZES
        | {"model_type": "ministral3", "head_dim": 32, "rope_parameters": rope, "max_position_embeddings": 4096},
        vision_config=TOWER | {"model_type": "pixtral", "image_size": 224, "patch_size": 14, "hidden_act": "silu"},
        image_token_index=tokenizer.convert_tokens_to_ids("[IMG]"),
    )
    saved(transformers.Mistral3ForConditionalGeneration(config), folder)


def text_only(folder, model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    saved(transformers.AutoModelForCausalLM.from_config(config), folder)
    toy_tokenizer("[TOOL_CALLS]" if model_type == "mistral" else "<|call|>", chat_template=TEMPLATE).save_pretrained(
        folder
    )


def gpt_oss(folder):
    """Its biases are large enough for the clamps to bind."""
    settings = {"head_dim": 32, "num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24}
    text_only(folder, "gpt_oss", **settings, swiglu_limit=7.0, max_position_embeddings=131072)
    tensors = load_file(folder / "model.safetensors")
    scaled = {
        name: x * (30 if name.endswith("gate_up_proj_bias") else 0.1 if name.endswith("down_proj") else 1)
        for name, x in tensors.items()
    }
    save_file(scaled, folder / "model.safetensors")


def in_mxfp4(folder):
    """Gives the experts random codes, as gpt-oss is published."""
    torch.manual_seed(0)
    tensors = load_file(folder / "model.safetensors")
    for name in [name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))]:
        experts, inputs, outputs = tensors.pop(name).shape
        tensors[f"{name}_blocks"] = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
        tensors[f"{name}_scales"] = torch.randint(119, 123, (experts, outputs, inputs // 32), dtype=torch.uint8)
    save_file(tensors, folder / "model.safetensors")
    edit(folder / "config.json", lambda config: config | {"quantization_config": {"quant_method": "mxfp4"}})


LARGE_GEMMA = {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "use_bidirectional_attention": "vision"}
SMALL_GEMMA = {"hidden_size_per_layer_input": 16, "num_kv_shared_layers": 3, "use_double_wide_mlp": True}
GEMMA_EXPERTS = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 32}
NGRAMS = {
    "ple_layer_ids": [1, 3],
    "heads_per_ngram": 2,
    "ngram_vocab_size_base": 100,
    "split_ngram_parts": 4,
    "eos_token_id": 363,
}
SEEING = {
    "Gemma 4 E2B": partial(
        gemma4, text=SMALL_GEMMA | {"vocab_size_per_layer_input": 278}, vision={"use_clipped_linears": True}
    ),
    "Gemma 4 26B": partial(
        gemma4, text=LARGE_GEMMA | GEMMA_EXPERTS | {"hidden_size_per_layer_input": 0}, vision={"standardize": True}
    ),
    "Gemma 4 unified": partial(gemma4, text=LARGE_GEMMA | {"moe_intermediate_size": None}),
    "Qwen3-VL": qwen3_vl,
    "Qwen3-VL with experts": partial(qwen3_vl, name="Qwen3VLMoe", **EXPERTS | {"moe_intermediate_size": 48}),
    "Ministral 3": ministral,
    "Qwen4": qwen4,
    "Qwen4 with experts": partial(
        qwen4, name="Qwen4Moe", **EXPERTS, **NGRAMS, shared_expert_intermediate_size=32, output_gate_type="sigmoid"
    ),
}
BLIND = {
    "Mistral 7B": partial(text_only, model_type="mistral", sliding_window=24),
    "gpt-oss": gpt_oss,
}
MODELS = SEEING | BLIND
