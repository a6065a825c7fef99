"""How pictures and videos enter a Qwen3.5 prompt."""

import re
from collections.abc import Sequence

import numpy as np

from core.media.loader import Clip, open_media
from core.media.picture import Picture
from core.media.sizing import Sizing
from core.media.storyboard import Storyboard
from core.media.timeline import time_label
from core.models.qwen35.config import VisionConfig
from core.prompt.segments import Media, Segment, Shot, View, with_media
from core.prompt.tokenizer import Tokenizer
from core.request.attachment import Attachment
from core.request.errors import LoadError, MediaError
from core.request.groups import Detail

START = "<|vision_start|>"
END = "<|vision_end|>"
PADS = {"image": "<|image_pad|>", "video": "<|video_pad|>"}
_PLACEHOLDER = re.compile("|".join(re.escape(START + pad + END) for pad in PADS.values()))


class QwenProcessor:
    def __init__(self, tokenizer: Tokenizer, config: VisionConfig) -> None:
        self._tokenizer = tokenizer
        self._sizing = Sizing(config.unit, config.picture_area, config.clip_area)
        if any(tokenizer.id_of(token) is None for token in (START, END, *PADS.values())):
            raise LoadError("The tokenizer has no tokens for pictures: use files that belong to one model.")
        self._pads = {kind: tokenizer.encode(pad)[0] for kind, pad in PADS.items()}

    def placeholder(self, kind: str) -> str:
        return START + PADS[kind] + END

    def view(self, attachment: Attachment, detail: Detail) -> View:
        media = open_media(attachment)
        if not isinstance(media, Picture):
            return self._view_clip(media, detail)
        size = self._sizing.picture(media.size, media.budget(detail))
        piece = self._piece("image", media.pixels(size)[None], attachment.identity)
        return View(len(piece.tokens), media.notes_at(size), [{"type": "image"}], [piece], self.placeholder("image"))

    def _view_clip(self, clip: Clip, detail: Detail) -> View:
        board = Storyboard.of(clip, detail)
        longest_label = time_label(clip.timeline.duration) + START + END  # each digit is a token
        label_tokens = len(self._tokenizer.encode(longest_label))
        copies = 2 if board.scenes else 1  # the model takes frames in pairs, and two scenes must not be blended
        timeline = clip.timeline
        is_uneven = not board.scenes and not timeline.steady  # as a screen recording is
        wanted = len(timeline.paired(board.count, timeline.allowance(detail))) if is_uneven else copies * board.count
        count, size = self._sizing.clip(clip.size, wanted, board.tokens, label_tokens)
        indices = timeline.paired(min(count, board.count), count) if is_uneven else board.indices(count // copies)
        frames = [frame for frame in clip.frames(indices, size) for _ in range(copies)]
        if len(frames) % 2:
            frames.append(frames[-1])
        said = board.words_after([time for time, _ in frames[::2]])
        text = ""
        pieces = []
        for (early, first), (late, second), words in zip(frames[::2], frames[1::2], said, strict=True):
            text += time_label((early + late) / 2) + self.placeholder("video") + self._tokenizer.shield(words)
            pieces.append(self._piece("video", np.stack([first, second]), clip.attachment.digest, (early, late)))
        tokens = len(self._tokenizer.encode(text)) + sum(len(piece.tokens) - 1 for piece in pieces)
        return View(tokens, board.notes(len(pieces)), [{"type": "video"}], pieces, text)

    def _piece(self, kind: str, frames: np.ndarray, source: str, times: tuple[float, ...] = ()) -> Media:
        _, height, width, _ = frames.shape
        tokens = [self._pads[kind]] * (height * width // self._sizing.unit**2)
        return Media(tokens, " ".join([source, *map(str, times), f"{width}x{height}"]), frames, times)

    def shot(self, piece: Media) -> Shot:
        return Shot(piece.inputs, piece.times, len(piece.tokens), self._sizing.unit)

    def segments(self, text: str, views: Sequence[View]) -> list[Segment]:
        first, *rest = _PLACEHOLDER.split(text)
        if len(rest) != len(views):
            raise MediaError(
                f"The chat template shows {len(rest)} of {len(views)} attachments: put them in user messages."
            )
        tokens = self._tokenizer.encode(
            first + "".join(view.text + after for view, after in zip(views, rest, strict=True))
        )
        return with_media(tokens, set(self._pads.values()), views)
