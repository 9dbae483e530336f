"""A real Ray cluster on this machine, on loopback. Each node has its own cache and device locks, as a machine would."""

import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nightlab.cluster.head import LEAN, LOOPBACK, QUIET, STORE_BYTES, local_ray, new_token
from nightlab.process import Child

RAY = str(Path(sys.executable).with_name("ray"))


@dataclass(frozen=True)
class Node:
    process: Child  # ending it kills the node without warning
    folder: Path


@dataclass(frozen=True)
class Cluster:
    address: str
    token: dict[str, str]  # the variables that a driver needs
    folder: Path
    stack: ExitStack

    def add_node(self, cpus: int = 1, gpus: int = 0, **variables: str) -> Node:
        """It joins within seconds."""
        folder = Path(tempfile.mkdtemp(prefix="node-", dir=self.folder))
        own = {"TMPDIR": str(folder), "NIGHTLAB_CACHE": str(folder / "cache")}
        options = {"address": self.address, "num-cpus": cpus, "num-gpus": gpus, "object-store-memory": STORE_BYTES}
        options |= dict.fromkeys(("min-worker-port", "max-worker-port", "dashboard-agent-listen-port"), 0)
        command = [RAY, "start", "--block", *(f"--{name}={value}" for name, value in options.items())]
        env = {**os.environ, **QUIET, **LOOPBACK, **LEAN, **self.token, **own, **variables}
        return Node(self.stack.enter_context(Child(command, folder, env)), folder)


@contextmanager
def open_cluster(folder: Path) -> Iterator[Cluster]:
    """Its head has room for no worker."""
    token = new_token(folder / "token")
    with local_ray({**os.environ, **token}, num_cpus=0, num_gpus=0) as address, ExitStack() as stack:
        yield Cluster(address, token, folder, stack)
