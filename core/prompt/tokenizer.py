"""Text to token ids and ids to bytes, keeping typed control tokens as text.

`escape` puts a mark inside anything that could begin a control token. The tokenizer looks for control tokens first,
and so misses these; its normaliser then removes the marks, and the rest is split as if they had never been there.
"""

import re
from collections.abc import Iterable, Sequence
from functools import cache, cached_property

import tokenizers
from gguf.vocab import bytes_to_unicode
from tokenizers import AddedToken, normalizers

from core.reply.reasoning import TAGS
from core.request.errors import SettingError

MARK = "\ufdd0"  # a noncharacter, which Unicode sets aside for a program's own use
SLICE_CHARACTERS = 32_768  # of a long text that is counted; tokenising takes some 200 bytes for each
OVERLAP_CHARACTERS = 256  # a cut changes no token that lies this far from it
_NOT_TEXT = re.compile(f"[{MARK}\ud800-\udfff]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_BYTE_OF = {character: byte for byte, character in bytes_to_unicode().items()}


def cleaned(text: str) -> str:
    """Without what is no text: lone surrogates, which JSON allows, and our own mark."""
    return _NOT_TEXT.sub("\ufffd", text)


class Tokenizer:
    def __init__(self, backend: tokenizers.Tokenizer) -> None:
        """Takes over `backend`, and changes it in place so that whoever else holds it honours the marks too."""
        self._backend = backend
        self._added = backend.get_added_tokens_decoder()
        controls = [
            token for token in self._added.values() if token.special or re.fullmatch(r"<.+>|\[.+]", token.content)
        ]
        backend.add_tokens([_unnormalised(token) for token in controls if token.normalized])
        backend.normalizer = normalizers.Sequence([normalizers.Replace(MARK, ""), *filter(None, [backend.normalizer])])
        backend.no_truncation()
        backend.no_padding()
        starts = {token.content[0] for token in controls if len(token.content.strip()) > 1}
        self._marks = str.maketrans({start: start + MARK for start in starts})
        self._byte_level = "ByteLevel" in repr(backend.decoder)
        self.size: int = max(backend.get_vocab_size(with_added_tokens=False), max(self._added, default=0) + 1)
        self.piece = cache(self._piece)
        self._markers = set(TAGS)

    def show(self, markers: Iterable[str]) -> None:
        """The special tokens in these texts are to reach a reply's parser, where the others add nothing to it."""
        self._markers.update(markers)
        self.piece.cache_clear()

    def control_at_start(self, text: str) -> int | None:
        """The control token that a text begins with, if any."""
        return next((token for token in self.encode(text)[:1] if token in self._added), None)

    def escape(self, text: str) -> str:
        """The text, made to stay text wherever a template puts it."""
        return cleaned(text).translate(self._marks)

    def encode(self, text: str) -> list[int]:
        """Control tokens count as such unless they were escaped. Nothing is added at either end."""
        return list(self._backend.encode_batch_fast([_SURROGATE.sub("\ufffd", text)], add_special_tokens=False)[0].ids)

    def count(self, text: str, *, most: int) -> int:
        """The tokens in a text, counted only until there are more than `most`.

        A long text is taken a slice at a time. The tokens around each cut are counted as they come out uncut.
        """
        tokens = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            overlap = max(start - OVERLAP_CHARACTERS, 0)
            tokens += len(self.encode(text[overlap : start + SLICE_CHARACTERS])) - len(self.encode(text[overlap:start]))
            if tokens > most:
                break
        return tokens

    def decode(self, tokens: Sequence[int]) -> str:
        """Control tokens are spelt out."""
        return b"".join(map(self.spelling, tokens)).decode(errors="replace")

    def spelling(self, token: int) -> bytes:
        return self.piece(token) or self.text_of(token).encode()

    @cached_property
    def opening(self) -> list[int]:
        """What the model wants before a text: a BOS token, or nothing."""
        found = self._backend.encode("a")
        return list(found.ids[: found.special_tokens_mask.index(0)])

    def check(self, name: str, tokens: Iterable[int]) -> None:
        for token in tokens:
            if not 0 <= token < self.size:
                raise SettingError(name, f"there is no token {token}: use ids from 0 to {self.size - 1}.")

    def id_of(self, token: str) -> int | None:
        found: int | None = self._backend.token_to_id(token)
        return found

    def text_of(self, token: int) -> str:
        """A token as the vocabulary spells it."""
        return str(self._backend.id_to_token(token) or "")

    def _piece(self, token: int) -> bytes:
        """The bytes that a token adds to a reply, which may end inside a character. Special tokens add none."""
        text = self.text_of(token)
        if added := self._added.get(token):
            is_hidden = added.special and not any(text in marker for marker in self._markers)
            return b"" if is_hidden else text.replace("▁", " ").encode()
        if self._byte_level:
            return bytes(_BYTE_OF[character] for character in text) if _BYTE_OF.keys() >= set(text) else text.encode()
        if byte := re.fullmatch(r"<0x([0-9A-F]{2})>", text):
            return bytes.fromhex(byte[1])
        return text.replace("▁", " ").encode()


def _unnormalised(token: AddedToken) -> AddedToken:
    return AddedToken(token.content, lstrip=token.lstrip, rstrip=token.rstrip, special=token.special, normalized=False)
