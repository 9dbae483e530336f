"""Saves a scored model's weights, and finds the module that they fit. Lives in the run's process."""

import contextlib
import gc
import json
from collections.abc import Callable
from pathlib import Path

import torch
import torch.nn.functional as F
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_model, save_model
from torch import Tensor, nn

from nightlab.errors import LabError

Predictor = Callable[[Tensor], Tensor]  # from a row of tokens to its logits
WITNESS_POSITIONS = 64
ROUNDING = 0.1  # nats, on average, between a compiled model and the same one run plainly


def save_weights(model: object, shape: tuple[int, int], device: torch.device, path: Path) -> None:
    """With the losses on a fixed row, which later show whether the weights are all that the model needs."""
    if not isinstance(model, nn.Module):
        raise LabError("evaluate_bpb was given a function. Only a torch.nn.Module has weights to save.")
    precision = torch.get_autocast_dtype(device.type) if torch.is_autocast_enabled(device.type) else None
    about: dict[str, object] = {"rows": shape[0], "autocast": precision and str(precision).removeprefix("torch.")}
    with contextlib.suppress(Exception):  # a model that can't be scored is saved all the same
        about["witness"] = _witness(lambda row: model(row.repeat(shape[0], 1))[0], shape[1], device).tolist()
    try:
        save_model(getattr(model, "_orig_mod", model), str(path), {"nightlab": json.dumps(about)})
    except Exception as error:  # the module is anyone's, and its score must not be lost over this
        raise LabError(repr(error)) from None


def rebuild(path: Path, length: int, device: torch.device) -> Predictor | None:
    """None if no module in this process fits the weights."""
    try:
        with safe_open(path, "pt") as file:
            about = json.loads(file.metadata()["nightlab"])
            shapes = {name: tuple(file.get_slice(name).get_shape()) for name in file.keys()}  # noqa: SIM118
    except (SafetensorError, KeyError, TypeError) as error:
        raise LabError(f"{path} is damaged: {error}") from None
    gc.unfreeze()
    modules = (each for each in gc.get_objects() if issubclass(type(each), nn.Module))
    model = next((each for each in modules if _fits(each, shapes)), None)
    if model is None:
        return None
    load_model(model, path)
    model.eval()

    @torch.no_grad()
    def predict(row: Tensor) -> Tensor:
        with torch.autocast(device.type, getattr(torch, about["autocast"] or "bfloat16"), bool(about["autocast"])):
            logits: Tensor = model(row.repeat(rows, 1))
        return logits[0].float()

    rows = 1
    try:
        seen = _witness(predict, length, device)
    except Exception:  # it takes only the batch size that it was scored with
        rows = about["rows"]
        seen = _witness(predict, length, device)
    if "witness" in about and not (seen - torch.tensor(about["witness"])).abs().mean() <= ROUNDING:
        raise LabError(
            "The rebuilt model does not predict as the trained one did. It must keep all that it learns "
            "in parameters and buffers, where state_dict() finds it."
        )
    return predict


def _fits(module: nn.Module, shapes: dict[str, tuple[int, ...]]) -> bool:
    own = {name: tuple(getattr(each, "shape", ())) for name, each in module.state_dict().items()}
    return bool(shapes) and shapes.items() <= own.items()  # of tied weights, one name is saved


@torch.no_grad()
def _witness(predict: Predictor, length: int, device: torch.device) -> Tensor:
    tokens = torch.arange(length + 1, device=device) * 7 % 256
    return F.cross_entropy(predict(tokens[:-1]).float(), tokens[1:], reduction="none")[:WITNESS_POSITIONS].cpu()
