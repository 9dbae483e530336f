"""Everything that a score depends on, besides the script and the seed."""

import secrets
from dataclasses import dataclass

from nightlab.corpus.store import Corpus, open_corpus, unigram_counts
from nightlab.corpus.tokenizer import BytePairTokenizer
from nightlab.device import Device, find_device
from nightlab.referee.exam import Exam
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

    @property
    def context(self) -> int:
        return self.settings.context or self.device.profile.context

    @property
    def environment(self) -> dict[str, str]:
        """Set for each run. A script that looks for a GPU by itself must find only the chosen device."""
        hidden = {} if self.device.kind == "cuda" else {"CUDA_VISIBLE_DEVICES": ""}
        return {"TORCHINDUCTOR_CACHE_DIR": str(self.settings.cache / "compiled"), **hidden}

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

    def rules(self, seed: int | None = None) -> Rules:
        """With the given seed, else the one in the settings, else a fresh one."""
        seed = next(each for each in (seed, self.settings.seed, secrets.randbits(31)) if each is not None)
        return Rules(self.context, self.settings.budget, self.device.kind, seed, str(self.corpus.public))

    def exam(self) -> Exam:
        return Exam(
            self.corpus.held_out("val", self.device.profile.scored_tokens),
            BytePairTokenizer.load(self.corpus.public).token_bytes(),
            unigram_counts(self.corpus.public),
            self.context,
        )


def open_arena(settings: Settings) -> Arena:
    device = find_device(settings.device)
    data = settings.data or device.profile.data
    note(f"device: {device}  data: {data}  budget: {settings.budget:g} s")
    return Arena(settings, device, open_corpus(data, settings))
