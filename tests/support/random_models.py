"""A tiny model of each family with random weights, saved by transformers and as a GGUF."""

import json
import shutil

import gguf
import numpy as np
import peft
import tokenizers
import torch
import transformers
from gguf import TokenType
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from core.system.paths import ASSETS
from tests.support.toy import TOY

SIZES = {
    "vocab_size": 832,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 4096,
    "bos_token_id": None,
    "pad_token_id": None,
    "eos_token_id": 789,
}
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
YARN = {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4, "original_max_position_embeddings": 64}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
GEMMA = {
    "num_hidden_layers": 7,
    "head_dim": 32,
    "query_pre_attn_scalar": 32,
    "sliding_window": 24,
    "rope_scaling": {"rope_type": "linear", "factor": 8.0},
}
VARIANTS = {
    "SmolLM2": ("llama", {"tie_word_embeddings": True}),
    "Llama 3": ("llama", {"rope_parameters": LLAMA3_ROPE}),
    "biased Llama": ("llama", {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "SmolLM3": ("smollm3", {}),
    "Qwen2.5": ("qwen2", {}),
    "Qwen3": ("qwen3", {"head_dim": 32}),
    "Gemma 3, text only": ("gemma3_text", GEMMA | {"rope_scaling": None}),
    "Llama, stretched": ("llama", {"rope_parameters": {"rope_type": "linear", "factor": 2.0, "rope_theta": 1e4}}),
    "Qwen3 with YaRN": ("qwen3", {"head_dim": 32, "rope_parameters": YARN}),
    "Gemma 3 with YaRN": ("gemma3_text", GEMMA | {"rope_scaling": YARN | {"rope_theta": 1e6}}),
    "Qwen3 with experts": ("qwen3_moe", EXPERTS | {"head_dim": 32, "norm_topk_prob": True}),
}
ONE_IS_ADDED = ("Gemma3RMSNorm", "Qwen4TextRMSNorm", "Qwen4MoeTextRMSNorm")  # to these norms' weights
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ part.text if part.type == 'text' else '<' + part.type + '>' }}{% endfor %}"
    "{% endif %}<|im_end|>\n{% endfor %}<|im_start|>assistant{{ '\\n' }}"
)


def randomised(model):
    """With norms and biases too, which transformers starts at 1 and 0."""
    torch.manual_seed(0)
    for name, parameter in model.named_parameters():
        adds_one = type(model.get_submodule(name.rpartition(".")[0])).__name__ in ONE_IS_ADDED
        parameter.data.normal_(1 if "norm" in name and name.endswith("weight") and not adds_one else 0, 0.15)
    return model.eval()


def text_model(folder, model_type, **settings):
    config = transformers.AutoConfig.for_model(model_type, **SIZES | settings)
    model = randomised(transformers.AutoModelForCausalLM.from_config(config))
    model.save_pretrained(folder)
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(TOY / "model" / name, folder)
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    return model


def smolvlm(folder):
    """Its tiles are 64 pixels across and take 4 tokens, and its processor cuts up to 3 along a side."""
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    marks += [f"<row_{row}_col_{column}>" for row in (1, 2, 3) for column in (1, 2, 3)]
    backend = tokenizers.Tokenizer.from_file(str(TOY / "model/tokenizer.json"))
    backend.add_special_tokens(marks)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end_of_utterance>")
    tile = {"max_image_size": {"longest_edge": 64}, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.3, 0.4, 0.5]}
    pictures = transformers.SmolVLMImageProcessor(size={"longest_edge": 192}, **tile)
    clips = transformers.SmolVLMVideoProcessor(size={"longest_edge": 192}, **tile)
    transformers.SmolVLMProcessor(pictures, tokenizer, clips, 4, TEMPLATE).save_pretrained(folder)
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.SmolVLMConfig(
        text_config=SIZES | {"model_type": "llama", "architectures": ["VLlama3ForCausalLM"]},
        vision_config=vision | {"image_size": 64, "patch_size": 16},
        scale_factor=2,
        image_token_id=backend.token_to_id("<image>"),
    )
    model = randomised(transformers.SmolVLMForConditionalGeneration(config))
    model.save_pretrained(folder)
    return model


def gemma3(folder):
    """Its images are 64 pixels across and take 16 tokens."""
    marks = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
    backend = tokenizers.Tokenizer.from_file(str(TOY / "model/tokenizer.json"))
    backend.add_special_tokens([*marks.values(), "<bos>", "<start_of_turn>", "<end_of_turn>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<bos>", extra_special_tokens=marks
    )
    pictures = transformers.Gemma3ImageProcessor(size={"height": 64, "width": 64}, image_seq_length=16)
    template = (ASSETS / "templates/gemma3.jinja").read_text("utf-8")
    transformers.Gemma3Processor(pictures, tokenizer, template, 16).save_pretrained(folder)
    vision = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 2}
    config = transformers.Gemma3Config(
        text_config=SIZES | GEMMA,
        vision_config=vision | {"image_size": 64, "patch_size": 8, "vision_use_head": False},
        mm_tokens_per_image=16,
        **{f"{name}_index": backend.token_to_id(token) for name, token in marks.items()},
    )
    model = randomised(transformers.Gemma3ForConditionalGeneration(config))
    model.save_pretrained(folder)
    return model


def vocabulary(folder, pre, rows=0):
    """A checkpoint's tokenizer as a GGUF's metadata, padded to so many rows."""
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    tokens = {number: (token, TokenType.NORMAL) for token, number in saved["model"]["vocab"].items()}
    for added in saved["added_tokens"]:
        tokens[added["id"]] = added["content"], TokenType.CONTROL if added["special"] else TokenType.USER_DEFINED
    listed = [tokens.get(number, (f"[PAD{number}]", TokenType.UNUSED)) for number in range(max(rows, len(tokens)))]
    merges = saved["model"]["merges"]
    return {
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.pre": pre,
        "tokenizer.ggml.tokens": [token for token, _ in listed],
        "tokenizer.ggml.token_type": [int(kind) for _, kind in listed],
        "tokenizer.ggml.merges": [merge if isinstance(merge, str) else " ".join(merge) for merge in merges],
    }


def write(path, architecture, metadata, tensors):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in metadata.items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def as_gguf(model, folder, path):
    """The language model, under the names that the gguf library gives its tensors."""
    config = model.config.get_text_config()
    architecture = config.model_type.removesuffix("_text").replace("_", "")
    rope = config.rope_parameters.get("full_attention", config.rope_parameters)
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    settings = {
        "block_count": config.num_hidden_layers,
        "context_length": config.max_position_embeddings,
        "embedding_length": config.hidden_size,
        "feed_forward_length": config.intermediate_size,
        "attention.head_count": config.num_attention_heads,
        "attention.head_count_kv": config.num_key_value_heads,
        "attention.key_length": head_dim,
        "attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "rope.freq_base": float(rope["rope_theta"]),
    }
    if architecture == "qwen3moe":
        settings |= {"expert_count": 4, "expert_used_count": 2, "expert_feed_forward_length": 32}
    if architecture == "gemma3":
        settings["attention.sliding_window"] = config.sliding_window
    if rope["rope_type"] in ("linear", "yarn"):
        settings |= {"rope.scaling.type": rope["rope_type"], "rope.scaling.factor": rope["factor"]}
    if rope["rope_type"] == "yarn":
        settings["rope.scaling.original_context_length"] = rope["original_max_position_embeddings"]
    kind = next(kind for kind, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.get_tensor_name_map(kind, config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        name, values = name.replace("text_model.", "").replace("language_model.", ""), parameter.detach().numpy()
        if architecture == "gemma3" and name.endswith("norm.weight"):
            values = values + 1
        if architecture in ("llama", "smollm3") and (".q_proj." in name or ".k_proj." in name):
            values = values.reshape(-1, 2, head_dim // 2, *values.shape[1:]).swapaxes(1, 2).reshape(values.shape)
        if name.endswith("gate_up_proj"):
            for half, own in zip(("gate", "up"), np.split(values, 2, 1), strict=True):
                tensors[names.get_name(name.replace("gate_up", half)) + ".weight"] = own
        elif name.endswith("experts.down_proj"):
            tensors[names.get_name(name) + ".weight"] = values
        elif not is_visual(name):
            tensors[names.get_name(name, (".weight", ".bias"))] = values
    if rope["rope_type"] == "llama3":
        plain = rope["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        tensors["rope_freqs.weight"] = (plain / ROPE_INIT_FUNCTIONS["llama3"](config)[0]).numpy()
    metadata = {f"{architecture}.{key}": value for key, value in settings.items()}
    metadata |= vocabulary(folder, "qwen35", config.vocab_size) | {
        "tokenizer.chat_template": (folder / "chat_template.jinja").read_text("utf-8")
    }
    if "<bos>" in (tokens := metadata["tokenizer.ggml.tokens"]):
        metadata["tokenizer.ggml.bos_token_id"] = tokens.index("<bos>")
    return write(path, architecture, metadata, tensors)


def is_visual(name):
    return any(part in name for part in ("vision_", "connector", "projector"))


def gemma3_tower(model):
    """The settings of its tower, and its tensors with the names and the norm that a GGUF has."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2), {}
    for name, parameter in model.named_parameters():
        if is_visual(name):
            name = name.removeprefix("model.").replace("_weight", ".weight").replace("tower.", "tower.vision_model.")
            tensors[names.get_name(name, (".weight", ".bias"))] = parameter.detach().numpy() + ("soft_emb" in name)
    settings = {"block_count": 2, "embedding_length": 32, "attention.head_count": 2, "image_size": 64, "patch_size": 8}
    return settings | {"attention.layer_norm_epsilon": 1e-6}, tensors


def gemma3_mmproj(model, path):
    settings, tensors = gemma3_tower(model)
    settings |= {"projection_dim": 64, "projector.scale_factor": 2, "image_mean": [0.5] * 3, "image_std": [0.5] * 3}
    metadata = {f"clip.vision.{key}": value for key, value in settings.items()}
    return write(path, "clip", metadata | {"clip.projector_type": "gemma3"}, tensors)


def as_mmproj(model, path, *, swapped=False):
    """Older converters `swapped` the names of the MLP's matrices."""
    names, tensors = gguf.get_tensor_name_map(gguf.MODEL_ARCH.MMPROJ, 2), {}
    for name, parameter in model.named_parameters():
        if is_visual(name):
            if swapped:
                name = name.replace("fc1", "fc2") if "fc1" in name else name.replace("fc2", "fc1")
            tensors[names.get_name(name, (".weight", ".bias"))] = parameter.detach().numpy()
    settings = {
        "block_count": 2,
        "embedding_length": 32,
        "feed_forward_length": 48,
        "attention.head_count": 2,
        "attention.layer_norm_epsilon": 1e-6,
        "projection_dim": 64,
        "projector.scale_factor": 2,
        "image_size": 64,
        "preproc_image_size": 192,
        "patch_size": 16,
        "image_mean": [0.4, 0.5, 0.6],
        "image_std": [0.3, 0.4, 0.5],
    }
    metadata = {f"clip.vision.{key}": value for key, value in settings.items()}
    return write(path, "clip", metadata | {"clip.projector_type": "idefics3"}, tensors)


def trained(base, folder, **config):
    """Save an adapter with random weights, and give its model."""
    torch.manual_seed(len(str(config)))
    model = peft.get_peft_model(base, peft.LoraConfig(init_lora_weights=False, **config))
    model.save_pretrained(folder, save_embedding_layers=False)
    return model.eval()


def fresh(name):
    return transformers.AutoModelForImageTextToText.from_pretrained(TOY / name, dtype=torch.float32)
