"""Rebuild a tokenizer from a GGUF: a byte-level BPE, of which it only names how text is split, or SentencePiece's."""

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
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _cased_words(ending: str, digits: str) -> str:
    """A capital letter after a small one begins a word."""
    words = (rf"[^\r\n\p{{L}}\p{{N}}]?{letters}{ending}" for letters in (f"{_UPPER}*{_LOWER}+", f"{_UPPER}+{_LOWER}*"))
    return "|".join([*words, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"])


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
    "tekken": Scheme((_cased_words("", r"\p{N}"),), whole_words=True, adds_bos=True),
    "gpt-4o": Scheme((_cased_words("(?i:'s|'t|'re|'ve|'m|'ll|'d)?", r"\p{N}{1,3}"),), whole_words=True),
}
"""By the value of `tokenizer.ggml.pre`."""
SENTENCEPIECE, WITH_MERGES = "llama", "gemma4"  # as `tokenizer.ggml.model` calls it, and its kind that lists merges
_IMAGE_TOKENS = ("<start_of_image>", "<end_of_image>")  # which Ollama lists as ordinary pieces
_PADDING = re.compile(r"\[PAD\d+]")


def scheme_name(file: GgufFile) -> str:
    """How a byte-level BPE splits text; or the kind of tokenizer, if it is another."""
    model = file.metadata.get("tokenizer.ggml.model", "unknown")
    return str(file.metadata.get("tokenizer.ggml.pre", "default") if model == "gpt2" else model)


def is_known(file: GgufFile) -> bool:
    return scheme_name(file) in (*SCHEMES, SENTENCEPIECE, WITH_MERGES)


def read_tokenizer(file: GgufFile) -> tokenizers.Tokenizer:
    if not is_known(file):
        raise NotNativeError(f"its tokenizer is of the kind {scheme_name(file)}")
    scheme = SCHEMES.get(scheme_name(file))
    keys = "tokens", "token_type", "scores" if scheme_name(file) == SENTENCEPIECE else "merges"
    tokens, kinds, order = (file.need(f"tokenizer.ggml.{key}") for key in keys)
    settings = file.under("tokenizer.ggml.")
    try:
        size = len(tokens)
        while kinds[size - 1] == TokenType.UNUSED or _PADDING.fullmatch(tokens[size - 1]):
            size -= 1  # the rows at the end that only pad the vocabulary
        vocabulary = dict(zip(tokens, range(size), strict=False))
        if scheme:
            tokenizer = _byte_level(vocabulary, order, scheme)
        else:
            kinds = [
                TokenType.CONTROL if token in _IMAGE_TOKENS else kind for token, kind in zip(tokens, kinds, strict=True)
            ]
            prefixed = settings.get("add_space_prefix", not file.architecture.startswith("gemma"))
            pairs = _pairs(order) if scheme_name(file) == WITH_MERGES else _pairs_by_score(vocabulary, order, kinds)
            tokenizer = _sentencepiece(vocabulary, pairs, prefixed=prefixed)
        tokenizer.add_tokens(
            [
                AddedToken(token, special=kind == TokenType.CONTROL, normalized=False)
                for token, kind in zip(tokens[:size], kinds, strict=False)
                if kind in (TokenType.CONTROL, TokenType.USER_DEFINED)
            ]
        )
        bos = settings.get("bos_token_id")
        if bos is not None and settings.get("add_bos_token", scheme.adds_bos if scheme else True):
            tokenizer.post_processor = processors.TemplateProcessing("BOS $A", special_tokens=[("BOS", bos)])
    except Exception as error:  # the library raises nothing more exact
        raise LoadError(f"The vocabulary in {file.path.name} is damaged: download it again.") from error
    return tokenizer


def _pairs(merges: Sequence[str]) -> Any:
    return [tuple(merge.split(" ", 1)) for merge in merges]


def _byte_level(vocabulary: dict[str, int], merges: Sequence[str], scheme: Scheme) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(
        tokenizers.models.BPE(vocabulary, _pairs(merges), ignore_merges=scheme.whole_words)
    )
    if scheme.nfc:
        tokenizer.normalizer = normalizers.NFC()
    splits = [pre_tokenizers.Split(Regex(pattern), "isolated") for pattern in scheme.splits]
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer


def _pairs_by_score(vocabulary: dict[str, int], scores: Sequence[float], kinds: Sequence[int]) -> Any:
    """SentencePiece lists no merges: any two neighbours that make a piece may merge, and the best score goes first."""
    pieces = {piece for piece, token in vocabulary.items() if kinds[token] == TokenType.NORMAL}
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(pieces, key=lambda piece: (-scores[vocabulary[piece]], vocabulary[piece]))
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in pieces and piece[cut:] in pieces
    ]


def _sentencepiece(vocabulary: dict[str, int], pairs: Any, *, prefixed: bool) -> tokenizers.Tokenizer:
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, pairs, byte_fallback=True))
    spaces = normalizers.Replace(" ", "▁")
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), spaces]) if prefixed else spaces
    return tokenizer


def read_encoder_tokenizer(file: GgufFile) -> tokenizers.Tokenizer:
    """BERT's WordPiece or XLM-RoBERTa's Unigram, with the marks that they put around a text or a pair."""
    settings, tokens = file.under("tokenizer.ggml."), file.need("tokenizer.ggml.tokens")
    if scheme_name(file) == "bert":  # the converter marks the beginnings of words, in place of what continues them
        pieces = [own[1:] if own[0] == "▁" else own if re.fullmatch(r"\[\w+]", own) else f"##{own}" for own in tokens]
        vocabulary = {piece: number for number, piece in enumerate(pieces)}
        tokenizer = tokenizers.Tokenizer(tokenizers.models.WordPiece(vocabulary, unk_token="[UNK]"))
        tokenizer.normalizer = normalizers.BertNormalizer(lowercase="The" not in vocabulary)
        tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
        tokenizer.post_processor = processors.BertProcessing(*((own, vocabulary[own]) for own in ("[SEP]", "[CLS]")))
    elif scheme_name(file) == "t5":
        scored = zip(tokens, file.need("tokenizer.ggml.scores"), file.need("tokenizer.ggml.token_type"), strict=True)
        scores = [(own, -1e6 if kind == TokenType.CONTROL else score) for own, score, kind in scored]
        tokenizer = tokenizers.Tokenizer(tokenizers.models.Unigram(scores, tokens.index("<unk>")))
        if table := settings.get("precompiled_charsmap"):
            tokenizer.normalizer = normalizers.Precompiled(bytes(table))
        words = [pre_tokenizers.WhitespaceSplit(), pre_tokenizers.Metaspace()]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence(words)
        tokenizer.post_processor = processors.RobertaProcessing(
            ("</s>", tokens.index("</s>")), ("<s>", tokens.index("<s>"))
        )
    else:
        raise LoadError(f"{file.path.name} has a tokenizer of the kind {scheme_name(file)}: use its safetensors.")
    return tokenizer
