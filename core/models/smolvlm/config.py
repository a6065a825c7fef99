"""The SigLIP tower's dimensions, under the names of its `config.json` and with transformers' defaults."""

from typing import Annotated, Literal, Self

from pydantic import BaseModel, Field, PositiveInt, model_validator

from core.models.layers.config import Shapes, under, with_biases
from core.models.layers.vision import BlockNames, Colour

BLOCK = BlockNames(
    norm1="layer_norm1",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    out="self_attn.out_proj",
    norm2="layer_norm2",
    up="mlp.fc1",
    down="mlp.fc2",
)


class SiglipConfig(BaseModel, frozen=True):
    num_hidden_layers: Annotated[int, Field(gt=0, le=1024)] = 12
    hidden_size: PositiveInt = 1152
    intermediate_size: PositiveInt = 3072
    num_attention_heads: PositiveInt = 16
    image_size: PositiveInt = 224  # the side of a tile
    patch_size: PositiveInt = 32
    layer_norm_eps: float = 1e-6
    hidden_act: Literal["gelu_pytorch_tanh"] = "gelu_pytorch_tanh"
    scale_factor: PositiveInt = 2  # so many patches along each side become one token
    out_hidden_size: PositiveInt
    tiles_across: PositiveInt = 4  # along a picture's longer side, as the model's own processor cuts it
    image_mean: Colour = (0.5, 0.5, 0.5)
    image_std: Colour = (0.5, 0.5, 0.5)

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        if self.patches_across % self.scale_factor or self.hidden_size % self.num_attention_heads:
            raise ValueError("the vision tower's sizes do not divide evenly")
        return self

    @property
    def patches_across(self) -> int:
        return self.image_size // self.patch_size

    @property
    def tile_tokens(self) -> int:
        return (self.patches_across // self.scale_factor) ** 2

    def shapes(self) -> Shapes:
        width = self.hidden_size
        shapes = with_biases(
            {"embeddings.patch_embedding": (width, 3 * self.patch_size**2), "post_layernorm": (1, width)}
        )
        shapes["embeddings.position_embedding.weight"] = (self.patches_across**2, width)
        shapes["connector.modality_projection.proj.weight"] = (self.out_hidden_size, width * self.scale_factor**2)
        for number in range(self.num_hidden_layers):
            shapes |= under(f"encoder.layers.{number}", BLOCK.shapes(width, self.intermediate_size))
        return under("visual", shapes)
