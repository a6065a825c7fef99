"""The multi-token-prediction head: one more layer, which guesses the token after next."""

import torch
from torch import Tensor

from core.kernels.backend import Layer
from core.kernels.batch import Batch
from core.kernels.state import AttentionState
from core.models.layers.attention import attention_block
from core.models.layers.config import TextConfig
from core.models.layers.mlp import mlp_block
from core.models.layers.state import State
from core.models.layers.text import TextModel
from core.models.layers.weights import Weights

# The whole output head would cost a third of a step for each draft. Low ids are the common tokens.
COMMON_TOKENS = 32768
SURE_ENOUGH = 0.6
LONGEST = 4


class DraftHead:
    def __init__(self, config: TextConfig, weights: Weights, text: TextModel, vocabulary: int) -> None:
        self.ops = weights.backend
        self.eps = config.rms_norm_eps
        self.text = text
        self.pre_fc_norm_embedding = weights.vector("pre_fc_norm_embedding.weight")
        self.pre_fc_norm_hidden = weights.vector("pre_fc_norm_hidden.weight")
        self.fc = weights.matrix("fc")
        self.norm = weights.vector("norm.weight")
        self.attention = attention_block(config, weights / "layers" / 0)
        self.stack = self.ops.stack([Layer(self.attention, mlp_block(config, weights / "layers" / 0))])
        self.lm_head = text.lm_head.first_rows(min(COMMON_TOKENS, vocabulary))

    def new_state(self) -> AttentionState:
        return self.attention.new_state()

    def _joined(self, embeddings: Tensor, hidden: Tensor) -> Tensor:
        embeddings = embeddings.to(self.ops.device, self.ops.dtype)
        normed = (
            self.ops.rms_norm(embeddings, self.pre_fc_norm_embedding, self.eps),
            self.ops.rms_norm(hidden, self.pre_fc_norm_hidden, self.eps),
        )
        return self.fc(torch.cat(normed, 1))

    def remember(self, embeddings: Tensor, hidden: Tensor, batch: Batch, states: list[AttentionState]) -> None:
        """Keep up with the model. `hidden` holds the state before each token; only keys and values are needed."""
        self.attention.remember(self._joined(embeddings, hidden), batch, states)

    def draft(self, state: State, token: int, count: int) -> list[int]:
        """Tokens to follow `token`, for as long as the head is sure of them. The state is left as it was."""
        memory = state.layers[-1]
        hidden = state.hidden[-1:]
        tokens = [token]
        assert isinstance(memory, AttentionState)
        length = memory.length
        for ahead in range(min(count, LONGEST)):
            batch = self.text.rotary.batch(torch.full((1, 3), state.position + ahead), [1])
            x = self.stack(self._joined(self.text.embed_tokens.lookup(tokens[-1:]), hidden), batch, [[memory]])
            hidden = self.ops.rms_norm(x, self.norm, self.eps)
            sureness, best = self.lm_head(hidden)[0].float().softmax(0).max(0)
            if sureness < SURE_ENOUGH:
                break
            tokens.append(int(best))
        memory.length = length
        return tokens[1:]
