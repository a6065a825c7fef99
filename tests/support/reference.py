"""transformers as the reference, and our models' logits to hold against it."""

from functools import cache

import av
import numpy as np
import torch
import transformers
from PIL import Image

from core.models.base import Chunk, Run
from core.prompt.segments import Media


@cache
def processor(folder):
    return transformers.AutoProcessor.from_pretrained(folder)


@cache
def model(folder):
    return transformers.AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32).eval()


def inputs(folder, parts):
    """What transformers' own processor makes of one user message."""
    content, images, videos, metadata = [], [], [], []
    for part in parts:
        if isinstance(part, str):
            content.append({"type": "text", "text": part})
        elif part.suffix in (".mp4", ".webm"):
            with av.open(part) as clip:
                frames = np.stack([frame.to_ndarray(format="rgb24") for frame in clip.decode(video=0)])
                metadata.append({"fps": float(clip.streams.video[0].average_rate), "total_num_frames": len(frames)})
            content.append({"type": "video"})
            videos.append(frames)
        else:
            content.append({"type": "image"})
            images.append(Image.open(part).convert("RGB"))
    text = processor(folder).apply_chat_template([{"role": "user", "content": content}], add_generation_prompt=True)
    clips = {"videos": videos, "video_metadata": metadata} if videos else {}
    return processor(folder)(text=text, images=images or None, **clips, return_tensors="pt")


@torch.inference_mode()
def logits(folder, parts):
    given, own = inputs(folder, parts), model(folder)
    if own.config.model_type == "gemma4_unified":  # its forward pass alone masks images otherwise than `generate` does
        embeddings = own.get_input_embeddings()(given["input_ids"])
        masked = own.config, embeddings, given["attention_mask"], None, None, given["mm_token_type_ids"]
        given = {**given, "attention_mask": own.create_masks_for_generate(*masked)}
    return own(**given).logits[0].numpy()


def chunks(model, prompt, size):
    for segment in prompt.segments:
        if isinstance(segment, Media):
            yield from model.chunks(segment, [None, *model.look(segment)][-1], size)
        else:
            yield from (Chunk(segment.tokens[at : at + size]) for at in range(0, len(segment.tokens), size))


@torch.inference_mode()
def our_logits(model, prompt, size=10**6):
    state = model.new_state()
    return np.concatenate([model.step([Run(c, state, len(c.tokens))])[0].logits for c in chunks(model, prompt, size)])


def divergence(ours, reference):
    """The mean KL divergence of our distributions from the reference's."""
    ours, reference = (torch.from_numpy(x[:, : ours.shape[1]]).log_softmax(-1) for x in (ours, reference))
    return float((reference.exp() * (reference - ours)).sum(-1).mean())


def pixels_of(loaded, prompt):
    """As transformers has them: [tiles, channel, y, x], normalised."""
    config = loaded.model.visual.config
    tiles = np.concatenate([segment.inputs for segment in prompt.segments if isinstance(segment, Media)])
    return torch.from_numpy((tiles / 255 - config.image_mean) / config.image_std).float().permute(0, 3, 1, 2)
