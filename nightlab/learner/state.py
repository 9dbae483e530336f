"""Everything about a learner but its tensors, as manifest.json holds it. Times are in bytes read."""

from typing import Annotated

from pydantic import BaseModel, Field

from nightlab.learner.recipe import Recipe

FORMAT_VERSION = 1
# A manifest may come from a stranger, so it can't name a file outside its folder.
FILE_PATTERN = r"^(experts/e\d+|core|routers|optim|text)-[0-9a-f]{12}\.safetensors$"
FileName = Annotated[str, Field(pattern=FILE_PATTERN)]
Demand = dict[int, float]  # by expert


class Expert(BaseModel):
    id: int  # never used again
    file: FileName | None = None  # a founder has none until it has been trained
    born: int = 0
    updates: int = 0
    requested: int = 0  # when it was last in the working set on merit
    seen: int = 0  # the same, with the trial slot
    share: float = 0  # of recent working sets

    def is_on_trial(self, now: int, recipe: Recipe) -> bool:
        return self.born > 0 and now - self.born < recipe.survival


class Subject(BaseModel):
    read: int = 0
    bookmark: int = 0  # where a read was cut short
    loss: float | None = None  # of its recent chunks
    demand: Demand = {}  # from its latest chunk


class Job(BaseModel):
    """A read, from which the same command resumes."""

    digest: str
    starts: dict[str, int]
    done: dict[str, int]
    subject: str = ""
    turn_left: int = 0
    replayed: int = 0


class Control(BaseModel):
    """What the controllers have seen of one set of held-out texts."""

    digest: str = ""
    checks: list[float] = []  # the latest losses
    is_jump_pending: bool = False
    far_gain: float = 0
    gap: float | None = None  # held-out loss less training loss


class State(BaseModel):
    preset: str
    recipe: Recipe
    seed: int
    context: int
    experts: list[Expert]  # in the order of the routers' rows
    next_id: int
    working_set: dict[int, int]  # each expert that is there on merit, and when it came
    trial: tuple[int, int] | None = None  # the same for the trial slot
    read: int = 0
    updates: int = 0
    replays: int = 0
    pace: float = 1  # the controller's factor on the rate
    loss: float | None = None  # of recent chunks, each scored before it was learned
    depth: float = 1
    subjects: dict[str, Subject] = {}
    job: Job | None = None
    control: Control = Control()

    @property
    def births(self) -> int:
        return self.next_id - self.recipe.founders

    @property
    def deaths(self) -> int:
        return self.next_id - len(self.experts)


class Snapshot(BaseModel):
    state: State
    core: FileName
    routers: FileName
    optim: FileName
    loss: float | None = None  # on the held-out texts of `state.control.digest`

    @property
    def files(self) -> set[str]:
        return {self.core, self.routers, self.optim, *(expert.file for expert in self.state.experts if expert.file)}


class Check(BaseModel):
    read: int
    losses: dict[str, float]  # held-out, by subject
    pace: float
    context: int
    experts: int
    depth: float


class Change(BaseModel):
    """Of the loss on one held-out text, in nats a byte."""

    subject: str
    is_given: bool
    is_known: bool
    before: float
    after: float
    error: float  # the standard error of the difference


class Outcome(BaseModel):
    """Of one read."""

    date: str
    bytes: int
    replayed: int
    seconds: float
    is_finished: bool
    is_saved: bool
    reverts: int
    gain: float
    forgetting: float | None  # None when there is nothing to measure it on
    worse: list[str]
    unmeasured: list[str]  # subjects that it knew, whose held-out text is gone
    subjects: list[Change]


class Manifest(BaseModel):
    version: int = FORMAT_VERSION
    latest: Snapshot
    best: Snapshot
    text: FileName | None = None
    checks: list[Check] = []
    reads: list[Outcome] = []

    @property
    def files(self) -> set[str]:
        return self.latest.files | self.best.files | ({self.text} if self.text else set())
