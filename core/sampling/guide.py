"""Hold an answer to a grammar, by ruling out the tokens that would leave it."""

import json
import threading
import time
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from core.reply.format import ReplyFormat
from core.reply.grammar import Part, answer_part
from core.reply.tools import Function
from core.request.errors import RequestError, SettingError
from core.request.groups import Structure

T = TypeVar("T")
MAX_GRAMMAR_BYTES = 1_000_000
SPARE_SECONDS, SECONDS_PER_TOKEN = 2.0, 0.01  # a grammar is followed on the engine's thread, so all replies wait for it


class Guide:
    """One sequence's place in its grammar."""

    def __init__(self, matcher: LLMatcher, own_end: int, spare: float) -> None:
        self._matcher = matcher
        self._own_end = own_end
        self._spare = spare

    def __deepcopy__(self, _: Any) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._own_end, self._spare)

    @property
    def notes(self) -> list[str]:
        ignored = "; ".join(dict.fromkeys(self._matcher.get_grammar_warnings()))
        return [f"Part of a schema or grammar is not enforced: {ignored[:500]}."] if ignored else []

    @property
    def complete(self) -> bool:
        """Whether nothing more can follow."""
        return self._matcher.is_stopped()

    def restrict(self, scores: np.ndarray, end_ids: Collection[int]) -> None:
        self._spare = min(self._spare + SECONDS_PER_TOKEN, SPARE_SECONDS)
        bits = np.frombuffer(self._checked(self._matcher.compute_bitmask), np.uint8)
        ruled_out = np.unpackbits(~bits, count=len(scores), bitorder="little").view(bool)
        if end_ids:
            ruled_out[self._own_end] = True
            ruled_out[list(end_ids)] = not self._matcher.is_accepting()
        np.putmask(scores, ruled_out, -np.inf)

    def follow(self, token: int) -> None:
        self._checked(lambda: self._matcher.consume_token(token))

    def _checked(self, work: Callable[[], T]) -> T:
        start = time.thread_time()
        result = work()
        self._spare -= time.thread_time() - start
        if self._matcher.is_error() or self._spare < 0:
            reason = _reason(self._matcher) or "it takes too long for each token"
            raise RequestError(f"The schema or grammar cannot be followed ({reason}): simplify it.")
        return result


class _Vocabulary:
    """A tokenizer in the shape that llguidance asks for. Only tokens without text are special to it."""

    bos_token_id = None

    def __init__(self, tokenizer: Any, end: int) -> None:
        self._tokenizer = tokenizer
        self.eos_token_id = end
        pieces = [tokenizer.piece(token) for token in range(tokenizer.size)]
        self.tokens = [piece or f"<[{token}]>".encode() for token, piece in enumerate(pieces)]
        self.special_token_ids = [token for token, piece in enumerate(pieces) if not piece]
        self._bytes = {piece[0]: token for token, piece in enumerate(pieces) if len(piece) == 1}

    def __call__(self, data: bytes) -> Sequence[int]:
        """Text that the grammar forces must come out exactly, even where the tokenizer would normalise it."""
        tokens = self._tokenizer.encode(data.decode())
        exact = b"".join(map(self._tokenizer.piece, tokens)) == data
        return tokens if exact else [self._bytes[byte] for byte in data if byte in self._bytes]


class Guides:
    """Makes guides for one model. Its vocabulary is indexed on first use, which takes a second or two."""

    def __init__(self, tokenizer: Any, end_ids: Collection[int], reply_format: ReplyFormat) -> None:
        self._tokenizer = tokenizer
        self._end = min(end_ids, default=0)
        self._format = reply_format
        self._indexed: LLTokenizer | None = None
        self._lock = threading.Lock()

    def guide(self, structure: Structure, functions: Mapping[str, Function]) -> Guide | None:
        """None if the answer is free."""
        name, answer = answer_part(structure) or ("", None)
        matcher = self._matcher(name, [answer]) if answer else None  # alone first, so that an error names its source
        parts = self._format.grammar(answer, functions, structure.tool_choice or "auto")
        if parts and parts != [answer]:
            matcher = self._matcher("tools", parts)
        return Guide(matcher, self._end, SPARE_SECONDS) if matcher else None

    def _matcher(self, name: str, parts: Sequence[Part]) -> LLMatcher:
        if len(grammar := json.dumps({"grammars": parts})) > MAX_GRAMMAR_BYTES:
            raise SettingError(name, f"as a grammar this takes over {MAX_GRAMMAR_BYTES:,} bytes: shorten it.")
        with self._lock:
            self._indexed = self._indexed or LLTokenizer(TokenizerWrapper(_Vocabulary(self._tokenizer, self._end)))
        matcher = LLMatcher(self._indexed, grammar, log_level=0, limits=LLParserLimits(verbose_errors=False))
        matcher.compute_bitmask()  # a grammar that allows nothing shows only now
        if matcher.is_error():
            raise SettingError(name, f"this cannot be followed ({_reason(matcher)}): mend or simplify it.")
        return matcher


def _reason(matcher: LLMatcher) -> str:
    return matcher.get_error().strip().split("\n")[0][:300]
