"""Embedders and rerankers that are not of BERT's family, through transformers."""

import numpy as np
import torch
import transformers

from core.models.others.loading import read_module
from core.models.placement import place, torch_device
from core.request.errors import LoadError
from core.system.settings import ModelSettings
from core.weights.folder import Folder


class TransformersEncoder:
    def __init__(self, name: str, folder: Folder, settings: ModelSettings, *, ranks: bool) -> None:
        kind = transformers.AutoModelForSequenceClassification if ranks else transformers.AutoModel
        source = {"pretrained_model_name_or_path": folder.path, "trust_remote_code": False}
        try:
            module = read_module(kind, source, torch.float32)
        except (ValueError, OSError, KeyError, ImportError, RuntimeError) as error:
            reason = str(error).strip().split("\n")[0][:200]
            raise LoadError(f"{name} cannot be loaded to embed or rank ({reason}): choose another model.") from error
        if ranks and module.config.num_labels != 1:
            raise LoadError(f"{name} gives several scores for a pair, so it is no reranker: choose a cross-encoder.")
        size = 4 * sum(tensor.size for tensor in folder.tensors().values())
        self._module = module.to(torch_device(place(name, settings.device, lambda _: size).device))
        self.context: int = getattr(module.config, "max_position_embeddings", 10**9)
        self.vocabulary: int = module.get_input_embeddings().num_embeddings

    @torch.inference_mode()
    def __call__(self, tokens: list[int], types: list[int], *, first_only: bool) -> np.ndarray:
        has_types = getattr(self._module.config, "type_vocab_size", 0) > 1
        given = {"input_ids": tokens} | ({"token_type_ids": types} if has_types else {})
        output = self._module(**{key: torch.tensor([row], device=self._module.device) for key, row in given.items()})
        return np.atleast_2d(output[0][0].cpu().numpy())
