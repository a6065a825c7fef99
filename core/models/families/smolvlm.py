"""SmolVLM2: Llama's layers, SigLIP and a pixel shuffle. An image is tiles and an overview; a frame is one tile."""

import math
from collections.abc import Generator, Sequence
from dataclasses import replace
from datetime import timedelta

import numpy as np
from num2words import num2words
from PIL import Image
from pydantic import PositiveInt

from core.kernels.state import Array, to_numpy
from core.media.loader import Clip
from core.media.picture import Picture
from core.media.pixels import Size, at_most
from core.media.storyboard import Storyboard
from core.models import formats, siglip
from core.models.families import llama
from core.models.family import Checkpoint, Embedded, Family, Lookup, Vision
from core.models.frames import FrameProcessor, frame_label, frames_view, picture_view, require_tokens
from core.models.weights import Weights
from core.prompt.segments import Media, View
from core.prompt.tokenizer import Tokenizer
from core.reply.format import JSON_CALLS
from core.request.errors import NotNativeError
from core.request.groups import Detail
from core.weights.folder import Folder
from core.weights.gguf_file import GgufFile
from core.weights.stored import Stored

PAD = "<image>"
AROUND = "<fake_token_around_image>"
OVERVIEW = "<global-img>"
FPS = 1  # as the model was trained
_PROJECTION = "connector.modality_projection.proj"


class SmolVlmConfig(siglip.SiglipConfig, frozen=True):
    hidden_size: PositiveInt = 1152
    num_attention_heads: PositiveInt = 16
    patch_size: PositiveInt = 32
    tiles_across: PositiveInt = 4  # along an image's longer side, as the model's own processor cuts it


class SmolVlmTower:
    def __init__(self, config: SmolVlmConfig, weights: Weights, tokenizer: Tokenizer) -> None:
        self.config = config
        self._pad_id = tokenizer.id_of(PAD)
        self._backend = weights.backend
        self._encoder = siglip.Siglip(config, weights)
        connector = replace(weights, biased=(), bulk=True)
        self._project = weights.record(
            lambda x: connector.linear(_PROJECTION, x, config.out_hidden_size),
            config.hidden_size * config.scale_factor**2,
        )

    def __call__(self, frames: np.ndarray) -> Generator[float, None, Array]:  # [tiles, side, side, 3]
        seen = []
        for done, tile in enumerate(frames):
            patches = yield from self._encoder(tile, done, len(frames))
            seen += self._project(patches.reshape(len(patches), -1))  # the pixel shuffle: a token's patches in one row
        return self._backend.joined(seen)

    def embed(self, media: Media, seen: Array, lookup: Lookup) -> Embedded:
        """An image's tokens are pads, which take what the tower saw, and the marks between its tiles."""
        embeddings = to_numpy(lookup(media.tokens))
        embeddings[np.array(media.tokens) == self._pad_id] = to_numpy(seen)
        return Embedded.in_line(embeddings)


class SmolVlmProcessor(FrameProcessor):
    def __init__(self, config: SmolVlmConfig, tokenizer: Tokenizer) -> None:
        require_tokens(tokenizer, PAD, AROUND)
        super().__init__(tokenizer, PAD)
        self._config = config

    def _view_picture(self, picture: Picture, detail: Detail) -> View:
        side = self._config.image_size
        budget = picture.budget(detail)
        across = self._tiles_across(picture.size, budget)
        scaled = _with_longer_side(picture.size, across * side)
        grid = self._grid(scaled)
        image = Image.fromarray(picture.pixels(at_most(picture.size, 2 * across * side)))
        image = _resized(_resized(image, scaled), Size(grid.width * side, grid.height * side))
        tiles = [_resized(image, Size(side, side))]
        if across > 1:
            corners = [(x * side, y * side) for y in range(grid.height) for x in range(grid.width)]
            tiles = [*(image.crop((x, y, x + side, y + side)) for x, y in corners), *tiles]
        piece = Media(self._tokens(grid), f"{picture.attachment.identity} {grid}", np.array(tiles))
        return picture_view(picture, piece, budget, scaled)

    def _tiles_across(self, size: Size, budget: int) -> int:
        """The model's own number if the budget allows it. Otherwise as many as fit and the picture has pixels for."""
        side = self._config.image_size
        most = self._config.tiles_across
        for across in (most, *range(min(math.ceil(max(size) / side), most), 1, -1)):
            if len(self._tokens(self._grid(_with_longer_side(size, across * side)))) <= budget:
                return across
        return 1

    def _grid(self, size: Size) -> Size:
        """The tiles that cover a picture of this size."""
        return Size(*(math.ceil(length / self._config.image_size) for length in size))

    def _tokens(self, grid: Size) -> Sequence[int]:
        pads = PAD * self._config.tile_tokens
        text = ""
        if grid != (1, 1):
            for row in range(1, grid.height + 1):
                text += "".join(f"{AROUND}<row_{row}_col_{column}>{pads}" for column in range(1, grid.width + 1)) + "\n"
            text += "\n"
        return self.tokenizer.encode(f"{text}{AROUND}{OVERVIEW}{pads}{AROUND}")

    def _view_clip(self, clip: Clip, detail: Detail) -> View:
        board = Storyboard.of(clip, detail, FPS)
        timeline = clip.timeline
        side = self._config.image_size
        tokens = self._tokens(Size(1, 1))
        room = board.tokens - len(self.tokenizer.encode(_introduction(board.count, timeline.duration) + "\n\n"))
        each = len(tokens) + len(self.tokenizer.encode(frame_label(timeline.duration)))
        indices = board.indices(max(min(board.count, room // each), 1))
        pieces = []
        for time, pixels in clip.frames(indices, at_most(clip.size, 2 * side)):
            tile = _resized(Image.fromarray(pixels), Size(side, side))
            pieces.append(Media(tokens, f"{clip.attachment.digest} {time}", np.array([tile]), (time,)))
        introduction = _introduction(len(pieces), timeline.duration)
        return frames_view(board, introduction, pieces, self.tokenizer)


def _introduction(frames: int, seconds: float) -> str:
    """In the words that the model was trained on."""
    length = timedelta(seconds=int(seconds))
    return f"You are provided the following series of {num2words(frames)} frames from a {length} [H:MM:SS] video.\n"


def _with_longer_side(size: Size, longer: int) -> Size:
    """The shorter side is rounded up to an even number, as the model's own processor does."""
    shorter = max(longer * min(size) // max(size), 1)
    shorter = min(shorter + shorter % 2, longer)
    return Size(longer, shorter) if size.width >= size.height else Size(shorter, longer)


def _resized(image: Image.Image, size: Size) -> Image.Image:
    return image.resize(size, Image.Resampling.LANCZOS)


# Files


def read_folder(folder: Folder) -> Checkpoint:
    formats.check_implemented(folder.config.get("text_config") or {}, {"model_type": ["llama"]})
    text = llama.LLAMA.folder_config(folder)
    pictures, _ = formats.processor_settings(folder)
    vision = SmolVlmConfig.model_validate(
        (folder.config.get("vision_config") or {})
        | {key: pictures[key] for key in ("image_mean", "image_std") if key in pictures}
        | {"scale_factor": folder.config.get("scale_factor", 2), "out_hidden_size": text.hidden_size}
    )
    if pictures.get("max_image_size", {}).get("longest_edge", vision.image_size) != vision.image_size:
        raise NotNativeError("its processor cuts tiles of another size than image_size")
    longest = pictures.get("size", {}).get("longest_edge") if pictures.get("do_image_splitting", True) else 1
    return _checkpoint(text, vision, longest, formats.folder_tensors(folder, experts=0))


def read_gguf(file: GgufFile, mmproj: GgufFile | None) -> Checkpoint:
    language = llama.LLAMA.read_gguf(file)
    if not mmproj:
        return language
    settings, tower = siglip.read_mmproj(mmproj, {"mm.model.fc": f"visual.{_PROJECTION}"})
    vision = SmolVlmConfig(**settings, scale_factor=mmproj.need("clip.vision.projector.scale_factor"))
    longest = mmproj.metadata.get("clip.vision.preproc_image_size")
    return _checkpoint(language.text, vision, longest, {**language.tensors, **tower})


def _checkpoint(
    text: llama.LlamaConfig, vision: SmolVlmConfig, longest_edge: int | None, tensors: dict[str, Stored]
) -> Checkpoint:
    if longest_edge:
        vision = vision.model_copy(update={"tiles_across": max(longest_edge // vision.image_size, 1)})
    return Checkpoint(text, vision, vision.with_whole_patches(tensors))


FAMILY = Family(
    name="SmolVLM2",
    model_types=("smolvlm",),
    architectures=("llama",),
    read_folder=read_folder,
    read_gguf=read_gguf,
    forward=llama.forward,
    end_tokens=("<end_of_utterance>",),
    reply_format=JSON_CALLS,
    vision=Vision(("idefics3",), SmolVlmProcessor, SmolVlmTower),
    telling_token=AROUND,
)
