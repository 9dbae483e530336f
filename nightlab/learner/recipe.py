"""The learner's sizes and rates, and its two presets. Lengths and intervals are in bytes read."""

from collections.abc import Iterable
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from nightlab.errors import LabError

MAX_EXPERTS = 4096


class Checked(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False, validate_default=True)


class Shape(Checked):
    """Fixed once a model exists."""

    width: int = Field(default=512, ge=8, le=8192, multiple_of=8)
    heads: int = Field(default=8, ge=1)
    prelude: int = Field(default=2, ge=0, le=64)  # dense blocks
    dense_width: int = Field(default=1408, ge=8, le=65_536)
    max_depth: int = Field(default=24, ge=1, le=128)  # passes through the recurrent block
    expert_width: int = Field(default=2048, ge=8, le=65_536, multiple_of=8)
    founders: int = Field(default=169, ge=1, le=MAX_EXPERTS)  # experts at the start
    top_k: int = Field(default=8, ge=1)
    ngram_rows: int = Field(default=0, ge=0, le=2**20)  # in each hashed table; 0 for none
    reservoir: int = Field(default=2**26, ge=0, le=2**30)  # of what it has read, kept for replay

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        if self.width % (2 * self.heads):
            raise ValueError("width must be a multiple of twice the heads")
        return self

    @property
    def expert_parameters(self) -> int:
        return 3 * self.expert_width * self.width


class Recipe(Shape):
    """Stored with the weights. So a new field's default must keep what older weights do, and no field may go."""

    # Halting
    halt_prior: float = Field(default=0.072, gt=0, lt=1)
    halt_weight: float = Field(default=0.01, ge=0)
    halt_at: float = Field(default=0.9, gt=0, le=1)  # the cumulative probability at which a byte stops
    depth_cap: float = Field(default=12.8, ge=0, le=128)  # training goes 1 + Poisson(this) deep at most; 0 for no cap

    # Paging
    resident: int = Field(default=32, ge=1, le=MAX_EXPERTS)
    cached: int = Field(default=96, ge=0)  # experts in RAM
    margin: float = Field(default=0.1, ge=0)
    dwell: int = Field(default=2048, ge=0)
    balance: float = Field(default=3.5e-4, ge=0)

    # Growth
    max_experts: int = Field(default=265, ge=1, le=MAX_EXPERTS)  # 10 GB
    growth_every: int = Field(default=2_000_000, ge=1)
    survival: int = Field(default=100_000_000, ge=1)
    max_on_trial: int = Field(default=50, ge=0)

    # The stream
    chunk: int = Field(default=2048, ge=16, le=65_536)  # for each update
    turn: int = Field(default=32_768, ge=1)  # of one subject
    context_start: int = Field(default=2048, ge=16, le=32_768)
    context_end: int = Field(default=4096, ge=16, le=32_768)
    context_every: int = Field(default=100_000, ge=1)

    # Learning
    rate: float = Field(default=3e-4, ge=0, le=1)
    trunk: float = Field(default=0.1, ge=0, le=10)  # as a share of the experts' rate
    ngram_rate: float = Field(default=10, ge=0, le=1000)  # as a multiple of the trunk's
    weight_decay: float = Field(default=0.1, ge=0, le=1)
    warm_up: int = Field(default=200, ge=1)  # updates

    # Not forgetting: these hold while it reads something other than what it knows.
    replay: float = Field(default=0.4, ge=0, le=0.9)  # the share of all bytes that come from the reservoir
    later_rate: float = Field(default=1, ge=0, le=10)  # as a share of the usual
    later_trunk: float = Field(default=0.1, ge=0, le=10)

    # Control
    check_every: int = Field(default=2**20, ge=1)
    save_minutes: float = Field(default=5, ge=0)
    revert_factor: float = Field(default=1.5, gt=1)
    max_reverts: int = Field(default=3, ge=0)

    @model_validator(mode="after")
    def _sizes_agree(self) -> Self:
        if self.top_k > min(self.resident, self.founders):
            raise ValueError("top_k can't be more than resident or founders")
        if self.context_start > self.context_end:
            raise ValueError("context_start can't be more than context_end")
        return self

    def training_flops(self, depth: float, seen: float) -> float:
        """Of the matmuls for one byte that goes this deep, and attends to `seen` others."""
        attention = 4 * self.width**2 + 2 * seen * self.width
        dense = attention + 3 * self.dense_width * self.width
        recurrent = attention + self.width**2 + 256 * self.width + self.top_k * self.expert_parameters
        return 6 * (self.prelude * dense + self.width**2 + depth * recurrent)

    def changed(self, **values: object) -> "Recipe":
        try:
            return Recipe.model_validate(self.model_dump() | values)
        except ValidationError as error:
            problem = error.errors()[0]
            if problem["type"] == "extra_forbidden":
                known = ", ".join(Recipe.model_fields)
                raise LabError(f"The learner has no setting {problem['loc'][0]!r}. It has: {known}.") from None
            subject = f"{problem['loc'][0]} is {problem['input']!r}: " if problem["loc"] else ""
            raise LabError(f"{subject}{problem['msg'].lower().removeprefix('value error, ')}.") from None


def parse_changes(assignments: Iterable[str]) -> dict[str, object]:
    """From texts of the form NAME=VALUE."""
    changes: dict[str, object] = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        if not equals:
            raise LabError(f"--set takes NAME=VALUE, not {assignment!r}.")
        changes[name.strip().lower().replace("-", "_")] = value.strip()
    return changes


PRESETS = {
    "full": Recipe(),
    "small": Recipe(
        width=128,
        heads=2,
        dense_width=256,
        max_depth=4,
        expert_width=128,
        founders=16,
        top_k=2,
        ngram_rows=2**16,
        halt_prior=0.4,
        halt_at=0.5,
        depth_cap=0,
        resident=8,
        cached=12,
        dwell=1024,
        max_experts=32,
        growth_every=2**18,
        survival=2**20,
        max_on_trial=3,
        chunk=1024,
        turn=1024,
        context_start=256,
        context_end=384,
        context_every=2**16,
        rate=2e-3,
        trunk=1,
        later_trunk=0.7,
        warm_up=100,
        reservoir=2**23,
        check_every=2**17,
        save_minutes=2,
    ),
}
