"""The `read` command: its files, its turn on the device, what it shows meanwhile, and Ctrl-C."""

import math
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from nightlab.device import Device, find_device
from nightlab.errors import LabError
from nightlab.interrupts import noting
from nightlab.learner.describing import sized
from nightlab.learner.memory import Memory
from nightlab.learner.opening import open_or_make, seed_of, turn_on
from nightlab.learner.reading import Reading
from nightlab.learner.recipe import parse_changes
from nightlab.learner.state import Manifest, Outcome
from nightlab.learner.store import Store, for_looking, for_saving
from nightlab.learner.subjects import gather
from nightlab.learner.syllabus import Syllabus
from nightlab.learner.writing import write
from nightlab.settings import Settings
from nightlab.text import note, one_line

LINE_EVERY = 15  # seconds
SAMPLE_BYTES = 120


@dataclass(frozen=True)
class Lesson:
    paths: Sequence[Path]
    held_out: Sequence[Path]
    weights: Path
    is_saved: bool
    preset: str | None = None
    changes: Sequence[str] = ()
    passes: int = 1
    minutes: float | None = None
    sample_every: float | None = None  # minutes

    def give(self, settings: Settings) -> Outcome:
        changes, column = parse_changes(self.changes), settings.text_column or "text"
        note(f"device: {(device := find_device(settings.device))}")
        texts = gather(self.paths, settings.cache, column)
        held_out = gather(self.held_out, settings.cache, column) if self.held_out else {}
        with self._opened(device, settings.cache) as store:
            latest = store.manifest.latest if store.manifest else None
            learner = open_or_make(store, self.preset, changes, device.kind, seed_of(settings))
            memory, state = Memory.load(store), learner.state
            syllabus = Syllabus.of(texts, held_out, memory, state.recipe.reservoir, state.subjects.keys())
            reading = Reading(learner, syllabus, self.passes, latest.state.recipe if latest else None)
            del learner, state  # a revert makes another, and the device may not hold two
            resumed = f", from {reading.stream.done / reading.stream.length:.0%}" if reading.stream.done else ""
            model = f"the learner in {self.weights}" if latest else f"a new {reading.learner.state.preset} learner"
            note(f"data: {sized(reading.stream.length)} of {one_line(', '.join(syllabus.fresh))}{resumed}, for {model}")
            with noting(signal.SIGINT, signal.SIGTERM, signal.SIGHUP) as is_stopped:  # it ends between two steps
                display = _Display(self, is_stopped)
                outcome = reading.run(math.inf if self.minutes is None else 60 * self.minutes, self.is_saved, display)
            self.plot(store.manifest)
            return outcome

    def plot(self, manifest: Manifest | None) -> None:
        if self.is_saved and manifest:
            from nightlab.learner.pictures import draw_history, save_picture

            save_picture(draw_history(manifest), self.weights / "learner.png", "")

    @contextmanager
    def _opened(self, device: Device, cache: Path) -> Iterator[Store]:
        """A second writer is refused at once. A dry run first waits for its turn, in which the weights may change."""
        if self.is_saved:
            with for_saving(self.weights) as store, turn_on(device):
                yield store
        else:
            with turn_on(device), for_looking(self.weights, cache, True) as store:
                yield store


class _Display:
    """Called between steps."""

    def __init__(self, lesson: Lesson, is_stopped: Callable[[], bool]) -> None:
        self._lesson, self._is_stopped = lesson, is_stopped
        self._line: tuple[float, int] | None = None
        self._sampled = time.monotonic()
        self._plotted: Manifest | None = None

    def __call__(self, reading: Reading) -> bool:
        now, learner, lesson = time.monotonic(), reading.learner, self._lesson
        state, (since, read) = learner.state, self._line or (now, learner.state.read)
        self._line = since, read
        if now - since >= LINE_EVERY:
            self._line = now, state.read
            note(
                f"{reading.stream.done / reading.stream.length:4.0%}  {max(0, state.read - read) / (now - since):,.0f} "
                f"bytes/s  loss {state.loss or math.nan:.3f}  depth {state.depth:.1f}  {len(state.experts)} experts"
            )
        if lesson.sample_every is not None and now - self._sampled >= 60 * lesson.sample_every:
            for name, is_guarded in (("raw", False), ("guarded", True)):
                with suppress(LabError):  # the next check deals with a model that has diverged
                    written = islice(write(learner, b"", 0, is_guarded, 0), SAMPLE_BYTES)
                    note(f"{name}: {one_line(''.join(each.text for each in written))}")
            self._sampled = time.monotonic()
        if (manifest := learner.store.manifest) is not self._plotted:
            if self._plotted:
                lesson.plot(manifest)
            self._plotted = manifest
        return not self._is_stopped()
