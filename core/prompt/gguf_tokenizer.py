"""Rebuild a byte-level BPE tokenizer from a GGUF, which holds the vocabulary but only names how text is split."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import tokenizers
from gguf import TokenType
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from core.request.errors import LoadError, NotNativeError
from core.weights.gguf_file import GgufFile


class Scheme(NamedTuple):
    splits: tuple[str, ...]  # patterns that cut a text into words, one after the other
    nfc: bool = False
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges would make of it
    adds_bos: bool = False  # unless the file says otherwise


def _words(letters: str, digits: str) -> str:
    return (
        rf"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{{L}}\p{{N}}]?[{letters}]+|{digits}"
        rf"| ?[^\s{letters}\p{{N}}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
    )


_GPT2_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
_QWEN2 = Scheme((_words(r"\p{L}", r"\p{N}"),), nfc=True)
_LLAMA3 = Scheme((_words(r"\p{L}", r"\p{N}{1,3}"),), whole_words=True, adds_bos=True)
SCHEMES = {
    "qwen35": Scheme((_words(r"\p{L}\p{M}", r"\p{N}"),), nfc=True),
    "qwen2": _QWEN2,
    "deepseek-r1-qwen": _QWEN2,
    "llama-bpe": _LLAMA3,
    "llama3": _LLAMA3,
    "smaug-bpe": _LLAMA3._replace(adds_bos=False),  # SmolLM3's
    "smollm": Scheme((r"\p{N}", _GPT2_WORDS)),
}
"""By the value of `tokenizer.ggml.pre`."""
_PADDING = re.compile(r"\[PAD\d+]")


def scheme_name(file: GgufFile) -> str:
    """How a byte-level BPE splits text; or the kind of tokenizer, if it is another."""
    model = file.metadata.get("tokenizer.ggml.model", "unknown")
    return str(file.metadata.get("tokenizer.ggml.pre", "default") if model == "gpt2" else model)


def read_tokenizer(file: GgufFile) -> tokenizers.Tokenizer:
    if (scheme := SCHEMES.get(scheme_name(file))) is None:
        raise NotNativeError(f"its tokenizer is of the kind {scheme_name(file)}")
    tokens, merges, kinds = (file.need(f"tokenizer.ggml.{key}") for key in ("tokens", "merges", "token_type"))
    try:
        tokenizer = _built(tokens, merges, kinds, scheme)
        bos = file.metadata.get("tokenizer.ggml.bos_token_id")
        if bos is not None and file.metadata.get("tokenizer.ggml.add_bos_token", scheme.adds_bos):
            tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", bos)])
    except Exception as error:  # the library raises nothing more exact
        raise LoadError(f"The vocabulary in {file.path.name} is damaged: download it again.") from error
    return tokenizer


def _built(tokens: Sequence[str], merges: Sequence[str], kinds: Sequence[int], scheme: Scheme) -> tokenizers.Tokenizer:
    """Without the rows at the end that only pad the vocabulary."""
    size = len(tokens)
    while kinds[size - 1] == TokenType.UNUSED or _PADDING.fullmatch(tokens[size - 1]):
        size -= 1
    vocabulary = dict(zip(tokens, range(size), strict=False))
    pairs: Any = [tuple(merge.split(" ", 1)) for merge in merges]
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, ignore_merges=scheme.whole_words))
    if scheme.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in scheme.splits]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.add_tokens(
        [
            AddedToken(token, special=kind == TokenType.CONTROL, normalized=False)
            for token, kind in zip(tokens[:size], kinds, strict=False)
            if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
        ]
    )
    return tokenizer
