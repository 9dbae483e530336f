"""Tensors in a store's files."""

import safetensors.torch
from safetensors import SafetensorError
from torch import Tensor

from nightlab.errors import LabError
from nightlab.learner.store import Store


def save(store: Store, stem: str, tensors: dict[str, Tensor]) -> str:
    return store.write(stem, safetensors.torch.save({name: each.detach().cpu() for name, each in tensors.items()}))


def load_into(tensors: dict[str, Tensor], store: Store, file: str) -> None:
    try:
        stored = safetensors.torch.load(store.read(file))
    except SafetensorError as error:
        raise LabError(f"The learner's {file} is damaged: {error}") from None
    for name, tensor in tensors.items():
        if name not in stored or stored[name].shape != tensor.shape:
            raise LabError(f"The learner's {file} has no {name} of the shape that its manifest gives.")
        tensor.detach().copy_(stored[name])
