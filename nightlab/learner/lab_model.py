"""The learner as the model of a lab's train.py: it learns from a batch, and gives logits for rows on their own."""

import tempfile
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from nightlab.learner.learner import Learner, first_state
from nightlab.learner.paging import on_device
from nightlab.learner.passages import START
from nightlab.learner.reader import Reader
from nightlab.learner.recipe import Recipe
from nightlab.learner.store import Store
from nightlab.learner.utilisation import utilisation

IMPOSSIBLE = -30.0  # the logit of a token that is no byte


class LabModel(nn.Module):
    """Its state_dict has one shape however the pool grows, which `nightlab sample` needs."""

    experts: Tensor
    routers: Tensor
    is_resident: Tensor
    sizes: Tensor

    def __init__(self, recipe: Recipe, vocabulary: int, device: torch.device, seed: int) -> None:
        super().__init__()
        self._scratch, self._vocabulary = tempfile.TemporaryDirectory(), vocabulary
        self.learner = Learner(first_state(recipe, "lab", seed), Store(Path(self._scratch.name)), device)
        self.network, most = self.learner.network, max(recipe.max_experts, recipe.founders)
        self.register_buffer("experts", torch.zeros(most, 3, recipe.expert_width, recipe.width))
        self.register_buffer("routers", torch.zeros(most, recipe.width + 1))
        self.register_buffer("is_resident", torch.zeros(most, dtype=torch.bool))
        self.register_buffer("sizes", torch.zeros(2, dtype=torch.long))  # the pool's, and the context
        self._is_packed = False
        self._scorer: Learner | None = None
        self.register_load_state_dict_post_hook(lambda *_: vars(self).update(_is_packed=True, _scorer=None))

    def learn(self, inputs: Tensor, targets: Tensor) -> float:
        """One row after another, as one stream. Returns the loss before learning."""
        self._is_packed, self._scorer = False, None
        return self.learner.learn(torch.cat([inputs[0, :1], targets.flatten()]).clamp(max=START).cpu().numpy())

    def train(self, mode: bool = True) -> "LabModel":
        if not mode:
            self._pack()
        return super().train(mode)

    def forward(self, inputs: Tensor) -> Tensor:
        scorer = self._scorer = self._scorer or self._unpack()
        rows = F.pad(inputs.clamp(max=START), (0, 1)).cpu().numpy()
        logits = torch.stack([torch.cat(list(Reader(scorer).logits(row))) for row in rows])
        return F.pad(logits.log_softmax(-1), (0, self._vocabulary - 256), value=IMPOSSIBLE)

    def summary(self, val_bpb: float, training_seconds: float, total_seconds: float) -> str:
        """The lines that every train.py ends with."""
        learner, state = self.learner, self.learner.state
        parameters = sum(each.numel() for each in self.parameters()) + self.experts[: len(state.experts)].numel()
        lines = {
            "val_bpb": f"{val_bpb:.6f}",
            "training_seconds": f"{training_seconds:.1f}",
            "total_seconds": f"{total_seconds:.1f}",
            "peak_vram_mb": f"{torch.cuda.max_memory_allocated() / 2**20 if learner.device.type == 'cuda' else 0:.1f}",
            "mfu_percent": f"{100 * utilisation(learner, state.read / training_seconds, state.depth):.2f}",
            "total_tokens_M": f"{state.read / 1e6:.1f}",
            "num_steps": state.updates,
            "num_params_M": f"{parameters / 1e6:.1f}",
            "depth": f"{state.depth:.1f}",
        }
        return "\n".join(["---", *(f"{name + ':':<18}{value}" for name, value in lines.items())])

    @torch.no_grad()
    def _pack(self) -> None:
        if self._is_packed:
            return
        state, pool, self._is_packed = self.learner.state, self.learner.pool, True
        for id, row in pool.row_of.items():
            self.experts[row], self.routers[row] = pool.fetch(id)[0], pool.routers[row]
            self.is_resident[row] = id in on_device(state)
        self.sizes.copy_(torch.tensor([len(state.experts), state.context]))

    def _unpack(self) -> Learner:
        """In fp32: bf16 rounds a byte differently as its neighbours change, and could send it to another expert."""
        self._pack()
        (count, context), recipe = self.sizes.tolist(), self.learner.state.recipe
        state = first_state(recipe.changed(cached=count), "lab", 0)
        state.experts, state.next_id, state.context = [], 0, context
        state.working_set = dict.fromkeys(self.is_resident[:count].nonzero()[:, 0].tolist(), 0)
        scorer = Learner(state, self.learner.store, self.learner.device, torch.float32)
        scorer.network = self.network
        for row in range(count):
            scorer.pool.add(self.experts[row], self.routers[row].to(scorer.device))
        return scorer
