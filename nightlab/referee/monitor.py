"""Watches a run from outside: holds it to its memory and disk, and counts the time that the machine took from it."""

import contextlib
import itertools
import shutil
import sys
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Self

import psutil

from nightlab.files import entries_under
from nightlab.process import Child
from nightlab.referee.clock import Clock
from nightlab.settings import Settings

TICK = 0.5  # seconds
PAUSE = 1.0  # a tick this late means that the machine, or nightlab, stood still
RECOUNT = 20  # ticks, at most, between two counts of the run's own files
GB = 1e9


@dataclass(frozen=True)
class Sample:
    """Running totals, in seconds."""

    at: float = field(default_factory=time.monotonic)
    wall: float = field(default_factory=time.time)  # unlike `at`, it goes on through a suspend
    ran: float = 0.0  # the run, on all cores
    queued: float = 0.0  # its threads, ready and waiting for a core
    busy: float = 0.0  # anything, on the cores that it may use
    stolen: float = 0.0  # by the hypervisor, on those cores
    is_stopped: bool = False


def share_lost(before: Sample, after: Sample) -> float:
    """A run that queues behind its own threads has lost nothing, and nor has one whose neighbour has other cores."""
    seconds = after.at - before.at
    if before.is_stopped or after.is_stopped or seconds > TICK + PAUSE:
        return 1.0
    ran, busy = max(0, after.ran - before.ran), after.busy - before.busy
    crowded = max(0, min(after.queued - before.queued, busy - ran))
    lost = crowded + (after.stolen - before.stolen) * min(1, ran / max(busy, 0.01))
    return lost / max(ran + lost, seconds)


class Monitor:
    def __init__(
        self, run: Child, clock: Clock, folders: Sequence[Path], settings: Settings, cancelled: threading.Event | None
    ) -> None:
        self.lost_seconds = 0.0  # of training
        self.paused_seconds = 0.0  # at any stage
        self.excess = ""  # why the run was ended
        self._run, self._clock, self._folders, self._cancelled = run, clock, folders, cancelled
        self._most_memory = (settings.memory_limit or 0.9 * _machine_memory() / GB) * GB
        self._free = self._free_space()
        self._most_disk = min(settings.disk_limit * GB, 0.9 * self._free)
        self._began, self._ticks = time.time(), itertools.count(1)
        self._pids: list[int] = []
        self._family: list[psutil.Process] = []
        self._done, self._thread = threading.Event(), threading.Thread(target=self._watch, daemon=True)

    def __enter__(self) -> Self:
        self._last = _sample([])
        self._thread.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()
        self._thread.join()

    def _watch(self) -> None:
        is_last = False
        while not is_last:
            is_last = self._done.wait(TICK)
            with contextlib.suppress(psutil.Error, OSError):  # a process ended as we looked
                processes = [] if is_last else self._processes()
                self._count_losses(_sample(processes))
                self.excess = self.excess or self._memory_excess(processes) or self._disk_excess(processes)
            if self.excess or (self._cancelled and self._cancelled.is_set()):
                self._run.end()

    def _processes(self) -> list[psutil.Process]:
        """Finding them reads every process on the machine, so it is done only when one has come or gone."""
        if (pids := psutil.pids()) != self._pids:
            self._pids, self._family = pids, psutil.Process(self._run.pid).children(recursive=True)
        return self._family

    def _count_losses(self, now: Sample) -> None:
        before, self._last = self._last, now
        training = min(now.at, self._clock.stopped or now.at) - max(before.at, self._clock.started or now.at)
        share, suspended = share_lost(before, now), (now.wall - before.wall) - (now.at - before.at)
        if training > 0:
            self.lost_seconds += training * share + (suspended if suspended > PAUSE else 0)
        if share == 1:
            self.paused_seconds += now.at - before.at

    def _memory_excess(self, processes: Sequence[psutil.Process]) -> str:
        # The resident size is quick to read, but counts shared pages in each process.
        if sum(each.memory_info().rss for each in processes) <= self._most_memory:
            return ""
        exact = (each.memory_full_info() for each in processes)
        if sum(getattr(each, "pss", each.uss) for each in exact) <= self._most_memory:
            return ""
        return f"It used more than {self._most_memory / GB:.3g} GB of memory (memory_limit)."

    def _disk_excess(self, processes: Sequence[psutil.Process]) -> str:
        # The free space is quick to read, but others write and delete too.
        if next(self._ticks) % RECOUNT and self._free - self._free_space() <= self._most_disk:
            return ""
        files = [status for folder in self._folders for _, status in entries_under(str(folder))]
        opened = (link.stat() for each in processes for link in Path(f"/proc/{each.pid}/fd").glob("*") if link.exists())
        files += {status.st_ino: status for status in opened if status.st_nlink == 0}.values()  # temporary files
        if sum(512 * each.st_blocks for each in files if each.st_ctime >= self._began) <= self._most_disk:
            return ""
        return f"It wrote more than {self._most_disk / GB:.3g} GB to disk (disk_limit, or most of the free space)."

    def _free_space(self) -> int:
        return shutil.disk_usage(self._folders[0]).free


def _machine_memory() -> int:
    """A container may have less than its host."""
    limits = (Path("/sys/fs/cgroup", name) for name in ("memory.max", "memory/memory.limit_in_bytes"))
    stated = (file.read_text().strip() for file in limits if file.exists())
    return min([psutil.virtual_memory().total, *(int(each) for each in stated if each.isdecimal())])


def _sample(processes: Sequence[psutil.Process]) -> Sample:
    is_stopped = any(each.status() == psutil.STATUS_STOPPED for each in processes)
    if sys.platform != "linux":  # which alone tells how long a thread has queued
        return Sample(is_stopped=is_stopped)
    threads = (path for each in processes for path in Path(f"/proc/{each.pid}/task").glob("*/schedstat"))
    ours = psutil.Process().cpu_affinity() or []
    cores = [times for core, times in enumerate(psutil.cpu_times(percpu=True)) if core in ours]
    return Sample(
        ran=sum(sum(each.cpu_times()[:4]) for each in processes),
        queued=sum(int(path.read_text().split()[1]) for path in threads) / 1e9,
        busy=sum(core.user + core.nice + core.system for core in cores),
        stolen=sum(core.steal for core in cores),
        is_stopped=is_stopped,
    )
