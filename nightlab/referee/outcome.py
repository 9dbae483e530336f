"""What the referee says about one run."""

from dataclasses import dataclass, field
from typing import Literal, Self

from nightlab.errors import LabError
from nightlab.text import last_lines

Status = Literal["ok", "crash", "timeout", "invalid"]


class Foul(Exception):
    """The run broke a rule. The message tells its author what to change."""


@dataclass(frozen=True)
class Outcome:
    status: Status
    val_bpb: float | None = None  # None unless the status is ok
    reason: str = ""
    training_seconds: float = 0.0
    total_seconds: float = 0.0
    startup_seconds: float = 0.0
    scoring_seconds: float = 0.0
    probe_seconds: float = 0.0  # the part of scoring that only checks
    script_seconds: float = 0.0  # from its process's start to its end
    tokens: int = 0  # training tokens that the run drew
    warm_up_tokens: int = 0  # those of them before the clock
    val_bytes: int = 0
    peak_memory_mb: float = 0.0  # the GPU's on CUDA, else the process's
    has_compiled: bool = False  # with torch.compile, by its own account; it only serves to plan time
    seed: int = 0
    lost_seconds: float = 0.0  # of training, to a suspend or to other programs
    protections: tuple[str, ...] = ()  # those of the sandbox that held
    curve: list[tuple[float, float]] = field(default_factory=list)  # (seconds, loss), as the run logged it
    log: str = ""

    @property
    def why_no_score(self) -> str:
        return f"No score ({self.status}): {self.reason}"

    def require(self, name: str) -> Self:
        """For a run that has to work."""
        if self.status != "ok":
            raise LabError(f"{name} failed ({self.status}): {self.reason}\n{last_lines(self.log, 30)}")
        return self
