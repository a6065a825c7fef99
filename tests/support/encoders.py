"""Tiny encoders with random weights. Each writer returns what transformers makes of a text."""

import string

import gguf
import torch
import transformers

VOCABULARY = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *string.ascii_lowercase]
SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
TOKENIZER = transformers.BertTokenizer({token: number for number, token in enumerate(VOCABULARY)})


def _random(kind, seed, **settings):
    torch.manual_seed(seed)
    model = kind(kind.config_class(vocab_size=len(VOCABULARY), **SIZES, **settings)).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight.normal_("norm.weight" in name.lower(), 0.2)
    return model


def _embedding(model):
    def embed(text):
        mean = model(**TOKENIZER(text, return_tensors="pt"))[0][0].mean(0)
        return mean / mean.norm()

    return embed


def _saved(model, folder):
    model.save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return model


def embedder(folder, seed=0):
    return _embedding(_saved(_random(transformers.BertModel, seed), folder))


def reranker(folder):
    model = _saved(_random(transformers.BertForSequenceClassification, 0, num_labels=1), folder)
    return lambda query, text: model(**TOKENIZER(query, text, return_tensors="pt")).logits.item()


def nomic_gguf(path, architecture="nomic-bert"):
    """Laid out as llama.cpp's converter does it."""
    model = _random(transformers.NomicBertModel, 0)
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_embedding_length(SIZES["hidden_size"])
    writer.add_feed_forward_length(SIZES["intermediate_size"])
    writer.add_block_count(SIZES["num_hidden_layers"])
    writer.add_head_count(SIZES["num_attention_heads"])
    writer.add_layer_norm_eps(model.config.layer_norm_eps)
    writer.add_context_length(2048)
    writer.add_rope_freq_base(1000)
    writer.add_pooling_type(gguf.PoolingType.MEAN)
    writer.add_tokenizer_model("bert")
    writer.add_token_list([token if token[0] == "[" else f"▁{token}" for token in VOCABULARY])
    first = model.embeddings
    modules = {"token_embd": first.word_embeddings, "token_types": first.token_type_embeddings}
    modules["token_embd_norm"] = first.LayerNorm
    for n, layer in enumerate(model.layers):
        fused = torch.cat([getattr(layer.self_attn, f"{own}_proj").weight for own in "qkv"])
        writer.add_tensor(f"blk.{n}.attn_qkv.weight", fused.numpy())
        modules |= {f"blk.{n}.ffn_{own}": getattr(layer.mlp, f"{own}_proj") for own in ("gate", "up", "down")}
        modules[f"blk.{n}.attn_output"] = layer.self_attn.o_proj
        modules[f"blk.{n}.attn_output_norm"] = layer.post_attention_layernorm
        modules[f"blk.{n}.layer_output_norm"] = layer.post_mlp_layernorm
    for name, module in modules.items():
        for end, weight in module.named_parameters():
            writer.add_tensor(f"{name}.{end}", weight.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return _embedding(model)
