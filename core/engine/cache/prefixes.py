"""One request's dealings with the cache. A key is a hash of the model, the owner, and all that was read."""

import hashlib
from array import array
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from core.engine.cache.disk import ending
from core.engine.cache.store import Store, Tensors
from core.kernels.state import Array
from core.prompt.segments import Media, Prompt, TextTokens

FORMAT = 5  # raise it when a model's saved state, or the kernels' layout of it, changes
QUICK_TO_READ = 512  # tokens


@dataclass(frozen=True)
class Prefixes:
    store: Store
    prompt: Prompt
    scope: str  # the model and the owner
    lasting: bool
    chat: str = ""
    project: str = ""

    def longest(self) -> tuple[int, Tensors | None]:
        """The longest beginning of the prompt that has a snapshot, leaving at least one token to read."""
        held = self.store.keys
        lengths = {int(digits) for key in held if (digits := key.partition("-")[0]).isdecimal()}
        found = {n: key for n, key in self._keys(n for n in lengths if n < len(self.prompt)).items() if key in held}
        for key in found.values():  # an edit will want the earlier ones
            self.store.touch(key)
        for length, key in reversed(found.items()):
            if (tensors := self.store.get(key)) is not None:
                return length, tensors
        return 0, None

    def keep(self, length: int, tensors: Tensors | None) -> None:
        """Checkpoints inside the instructions stay in memory, since each would write most of the same keys again."""
        first = 0 if self.project else max(self.prompt.shared, self.prompt.preamble)
        is_checkpoint = first < length < self.prompt.instruction_tokens
        if tensors is not None:
            key = self._keys([length])[length]
            self.store.put(key, tensors, lasting=self.lasting and not is_checkpoint, quick=length < QUICK_TO_READ)

    def keep_after(self, reply: Sequence[int], tensors: Tensors | None) -> None:
        """Keeps the state of a model that has read the prompt and these tokens."""
        longer = replace(self.prompt, segments=[*self.prompt.segments, TextTokens(reply)])
        replace(self, prompt=longer).keep(len(longer), tensors)

    def seen(self, media: Media) -> Array | None:
        tensors = self.store.get(self._media_key(media))
        return tensors["seen"] if tensors else None

    def keep_seen(self, media: Media, seen: Array) -> None:
        self.store.put(self._media_key(media), {"seen": seen}, lasting=self.lasting)

    def _media_key(self, media: Media) -> str:
        digest = hashlib.sha256(repr((FORMAT, self.scope, media.digest)).encode()).hexdigest()
        return f"seen-{digest}{ending(self.project)}{ending(self.chat)}"

    def _keys(self, lengths: Iterable[int]) -> dict[int, str]:
        """In one pass over the prompt. Media is taken whole or not at all."""
        wanted = sorted(lengths, reverse=True)
        keys = {}
        start = 0
        digest = hashlib.sha256(repr((FORMAT, self.scope)).encode())
        for segment in self.prompt.segments:
            stop = start + len(segment.tokens)
            done = start
            if isinstance(segment, Media):
                digest.update(repr(segment.digest).encode())
            while wanted and wanted[-1] <= stop:
                length = wanted.pop()
                digest.update(array("i", segment.tokens[done - start : length - start]))
                done = length
                if length == stop or not isinstance(segment, Media):
                    chat = self.chat if length > self.prompt.preamble else ""  # the preamble holds nothing of a chat
                    keys[length] = f"{length}-{digest.hexdigest()}{ending(self.project)}{ending(chat)}"
            digest.update(array("i", segment.tokens[done - start :]))
            start = stop
        return keys
