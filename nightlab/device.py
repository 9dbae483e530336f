"""Which device trains, what it implies, and whose turn it is."""

import contextlib
import json
import os
import platform
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from nightlab.errors import LabError
from nightlab.text import last_lines, note


@dataclass(frozen=True)
class Profile:
    data: str
    context: int
    scored_tokens: int
    step_tokens: int  # the published recipe's step: the unit of the warm-up allowance


SMALL = Profile("builtin", 512, 131_072, 8192)
PROFILES = {"cuda": Profile("climbmix", 2048, 40 * 524_288, 2**19), "cpu": SMALL, "mps": SMALL}

# Asked in a child process, so that the supervisor holds neither torch nor a GPU context.
GPU_PROBE = """
import json, sys, torch
kind = sys.argv[1]
(torch.ones(1, device=kind) + 1).item()
gpu = torch.cuda.get_device_properties(0) if kind == "cuda" else None
print(json.dumps([gpu.name, str(gpu.uuid)] if gpu else None))
"""
GPU_FIXES = {
    "cuda": "Install a CUDA build of torch that suits your driver (pytorch.org/get-started)",
    "mps": "Install an arm64 build of Python and torch on macOS 14 or later",
}


@dataclass(frozen=True)
class Device:
    kind: str  # cpu, cuda or mps
    name: str
    unit: str = "0"  # tells two cards of one model apart. On a CPU, its first core
    cores: tuple[int, ...] = ()  # a CPU's

    @property
    def profile(self) -> Profile:
        return PROFILES[self.kind]

    def __str__(self) -> str:
        return f"{self.kind} ({self.name})"


class Turn:
    """A hold on a GPU, or on each of some cores."""

    def __init__(self, purpose: str, units: Sequence[object]) -> None:
        paths = (Path(tempfile.gettempdir(), f"nightlab-{os.getuid()}-{purpose}-{unit}.lock") for unit in units)
        self._locks = [FileLock(path, thread_local=False) for path in paths]

    def take(self, *, waits: bool) -> bool:
        """All take their locks in one order, so no two wait for each other."""
        try:
            for lock in self._locks:
                lock.acquire(blocking=waits)
        except Timeout:
            self.release()
            return False
        return True

    def release(self) -> None:
        for lock in self._locks:
            lock.release()


def device_kind(choice: str) -> str:
    return _present_kind() if choice == "auto" else choice


def find_device(choice: str) -> Device:
    if (kind := device_kind(choice)) == "cpu":
        cores = _our_cores()
        return Device("cpu", f"{_processor_name()}, {len(cores)} cores", str(cores[0]), cores)
    probe = subprocess.run([sys.executable, "-P", "-c", GPU_PROBE, kind], capture_output=True, text=True)
    if probe.returncode:
        raise LabError(
            f"torch can't use the {kind} device: {last_lines(probe.stderr, 3)}\n"
            f"{GPU_FIXES[kind]}, or choose the CPU with NIGHTLAB_DEVICE=cpu."
        )
    card = json.loads(probe.stdout.splitlines()[-1])
    return Device(kind, *card) if card else Device(kind, _processor_name())  # Apple's GPU is part of its chip


def usable_cores() -> int:
    return len(_our_cores())


def share_of_cores(workers: int, each: int | None) -> list[tuple[int, ...]]:
    """Every disjoint set of `each` cores, of which there must be one for each worker."""
    cores = _our_cores()
    each = each or max(1, len(cores) // workers)
    if workers * each > len(cores):
        raise LabError(
            f"{workers} x {each} cores are asked for (workers x worker_cores), and this machine has {len(cores)}."
        )
    if each < len(cores) and sys.platform != "linux":
        raise LabError("Only Linux can keep a worker to some of the cores. Leave out workers and worker_cores.")
    return [cores[start : start + each] for start in range(0, len(cores) - each + 1, each)]


def keep_to_cores(cores: Sequence[int]) -> None:
    """This process, with all of its threads, and whatever it starts."""
    if sys.platform == "linux":
        for thread in Path("/proc/self/task").iterdir():
            with contextlib.suppress(ProcessLookupError):
                os.sched_setaffinity(int(thread.name), cores)


def claim_cores(count: int) -> Turn:
    """Keeps this process to cores that no other worker on the machine has, for as long as the claim lives."""
    for cores in share_of_cores(1, count):
        if (claim := Turn("worker", cores)).take(waits=False):
            keep_to_cores(cores)
            return claim
    raise LabError(f"Other workers have its {usable_cores()} cores. It may declare more CPUs to Ray than it has.")


def take_turn(device: Device) -> Turn:
    """Waits until no other run of this user's is on the GPU, or on any of the cores. The caller releases it."""
    turn = Turn(device.kind, device.cores or [device.unit])
    if not turn.take(waits=False):
        note(f"Waiting for another run to finish on {device}.")
        turn.take(waits=True)
    return turn


def _our_cores() -> tuple[int, ...]:
    return tuple(sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else range(os.cpu_count() or 1))


def _present_kind() -> str:
    """Goes by the hardware and not by torch, so that a broken GPU set-up is never a silent CPU run."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and (any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/nvidia-smi").exists()):
        return "cuda"
    return "mps" if (sys.platform, platform.machine()) == ("darwin", "arm64") else "cpu"


def _processor_name() -> str:
    if sys.platform == "darwin":
        return subprocess.check_output(["/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string"], text=True).strip()
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
