"""Everything that a score depends on, besides the script and the seed."""

import secrets
from dataclasses import dataclass
from pathlib import Path

from nightlab.corpus.store import Corpus, HeldOut, open_corpus, unigram_counts
from nightlab.corpus.tokenizer import BytePairTokenizer
from nightlab.device import Device, find_device
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.referee.exam import Exam
from nightlab.referee.sandbox.probe import PROTECTIONS, protections
from nightlab.settings import Settings
from nightlab.text import note


@dataclass(frozen=True)
class Rules:
    """What a run is told."""

    context: int
    budget: float
    device: str
    seed: int
    public: str  # the folder with the tokenizer and the unigram counts


@dataclass(frozen=True)
class Arena:
    settings: Settings
    device: Device
    corpus: Corpus
    compiled: Path  # the compile cache
    private: tuple[Path, ...]  # what holds held-out text or test scores
    lab: Lab
    split: HeldOut = "val"  # a run on the test split starts with an empty compile cache

    @property
    def context(self) -> int:
        return self.settings.context or self.device.profile.context

    @property
    def scored_tokens(self) -> int:
        """Four times as many bytes cover about the same text as a BPE's tokens."""
        return self.device.profile.scored_tokens * (4 if self.settings.vocabulary == "bytes" else 1)

    @property
    def environment(self) -> dict[str, str]:
        """Set for each run. A script that looks for a GPU by itself must find only the chosen device."""
        return {} if self.device.kind == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}

    @property
    def protections(self) -> tuple[str, ...]:
        return protections() if self.settings.sandbox == "on" else ()

    @property
    def fingerprint(self) -> dict[str, str]:
        """Scores compare only where all of these agree."""
        return {
            "vocabulary": str(self.settings.vocabulary),
            "data": self.corpus.digest,
            "context": str(self.context),
            "budget": f"{self.settings.budget:g}",
            "device": str(self.device),
        }

    @property
    def defining_settings(self) -> dict[str, object]:
        """Those that give this fingerprint again, whatever the defaults are by then."""
        kept = self.settings.model_dump(include={"budget", "vocabulary", "num_shards", "text_column"})
        device = {"device": self.device.kind, "worker_cores": len(self.device.cores) or None}
        return kept | device | {"data": self.corpus.name, "context": self.context}

    def require_sandbox(self) -> None:
        if self.settings.sandbox == "on" and not {"reading", "writing"} <= set(self.protections):
            raise LabError(
                "This machine can't confine a run's files (Linux needs Landlock, from 5.13), so the code that an "
                "agent writes could read and change all of yours. To accept that, pass --sandbox off."
            )

    def describe_sandbox(self) -> str:
        if self.settings.sandbox == "off":
            return "sandbox: off"
        gaps = [can for name, can in PROTECTIONS.items() if name not in self.protections]
        return f"sandbox: on this machine, a run can still {', '.join(gaps)}" if gaps else "sandbox: on"

    def rules(self, seed: int | None = None) -> Rules:
        """With the given seed, else the one in the settings, else a fresh one."""
        seed = next(each for each in (seed, self.settings.seed, secrets.randbits(31)) if each is not None)
        return Rules(self.context, self.settings.budget, self.device.kind, seed, str(self.corpus.public))

    def exam(self) -> Exam:
        return Exam(
            self.corpus.held_out(self.split, self.scored_tokens),
            BytePairTokenizer.load(self.corpus.public).token_bytes(),
            unigram_counts(self.corpus.public),
            self.context,
        )


def open_arena(settings: Settings, lab: Lab | None = None, device: Device | None = None) -> Arena:
    """`device` is that of a cluster's workers, in place of this machine's."""
    device = device or find_device(settings.device)
    data = settings.data or device.profile.data
    note(f"device: {device}  data: {data}  budget: {settings.budget:g} s")
    return make_arena(settings, device, open_corpus(data, settings), lab)


def make_arena(settings: Settings, device: Device, corpus: Corpus, lab: Lab | None = None) -> Arena:
    """The lab is by default the one around the working folder."""
    compiled, lab = settings.cache / "compiled" / f"{device.kind}-{device.unit}", lab or Lab.around(Path.cwd())
    private = (settings.cache, lab.state, lab.report, *corpus.sources)
    return Arena(settings, device, corpus, compiled, tuple(path.resolve() for path in private), lab)
