"""Which device trains, what it implies, and whose turn it is."""

import json
import os
import platform
import subprocess
import sys
import tempfile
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
print(json.dumps([gpu.name, str(gpu.uuid)] if gpu else ["Apple GPU", "0"]))
"""
GPU_FIXES = {
    "cuda": "Install a CUDA build of torch that suits your driver (pytorch.org/get-started)",
    "mps": "Install an arm64 build of Python and torch on macOS 14 or later",
}


@dataclass(frozen=True)
class Device:
    kind: str  # cpu, cuda or mps
    name: str
    unit: str = "0"  # tells two cards of one model apart

    @property
    def profile(self) -> Profile:
        return PROFILES[self.kind]

    def __str__(self) -> str:
        return f"{self.kind} ({self.name})"


def find_device(choice: str) -> Device:
    kind = _present_kind() if choice == "auto" else choice
    if kind == "cpu":
        return Device("cpu", f"{_processor_name()}, {usable_cores()} cores")
    probe = subprocess.run([sys.executable, "-P", "-c", GPU_PROBE, kind], capture_output=True, text=True)
    if probe.returncode:
        raise LabError(
            f"torch can't use the {kind} device: {last_lines(probe.stderr, 3)}\n"
            f"{GPU_FIXES[kind]}, or choose the CPU with NIGHTLAB_DEVICE=cpu."
        )
    return Device(kind, *json.loads(probe.stdout.splitlines()[-1]))


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def take_turn(device: Device) -> FileLock:
    """Waits until no other run of this user's is on the device. The caller releases the lock."""
    path = Path(tempfile.gettempdir(), f"nightlab-{os.getuid()}-{device.kind}-{device.unit}.lock")
    lock = FileLock(path, thread_local=False)
    try:
        lock.acquire(timeout=0)
    except Timeout:
        note(f"Waiting for another run to finish on {device}.")
        lock.acquire()
    return lock


def _present_kind() -> str:
    """Goes by the hardware and not by torch, so that a broken GPU set-up is never a silent CPU run."""
    hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if not hidden and (any(Path("/dev").glob("nvidia[0-9]*")) or Path("/usr/lib/wsl/lib/nvidia-smi").exists()):
        return "cuda"
    return "mps" if (sys.platform, platform.machine()) == ("darwin", "arm64") else "cpu"


def _processor_name() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.machine())
