"""A real Ray cluster on this machine, on loopback. Each node has its own cache and device locks, as a machine would."""

import os
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from unittest import mock

from nightlab.cluster.head import LEAN, LOOPBACK, QUIET, new_token, without_api_server
from nightlab.process import passing_folder

WATCHFUL = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}  # a dead node is soon seen


@dataclass(frozen=True)
class Node:
    folder: Path
    processes: Any


@dataclass(frozen=True)
class Cluster:
    address: str
    token: dict[str, str]  # the variables that a driver needs
    folder: Path
    nodes: Any

    def add_node(self, cpus: int = 1, gpus: int = 0, **variables: str) -> Node:
        folder = Path(tempfile.mkdtemp(prefix="node-", dir=self.folder))
        own = {"TMPDIR": str(folder), "NIGHTLAB_CACHE": str(folder / "cache")}
        with mock.patch.dict(os.environ, QUIET | LOOPBACK | LEAN | self.token | own | variables):
            return Node(folder, self.nodes.add_node(num_cpus=cpus, num_gpus=gpus))

    def kill(self, node: Node) -> None:
        self.nodes.remove_node(node.processes, allow_graceful=False)


@contextmanager
def open_cluster(folder: Path) -> Iterator[Cluster]:
    """Its head has room for no worker. Ray keeps its first token, so a process can open only one."""
    token = new_token(folder / "token")
    with passing_folder("nl-nodes-", Path("/tmp")) as sockets:  # a socket's name must be short
        with mock.patch.dict(os.environ, QUIET | LOOPBACK | LEAN | token | {"RAY_TMPDIR": str(sockets)}):
            from ray.cluster_utils import Cluster as Nodes

            with without_api_server():
                head = {"num_cpus": 0, "no_monitor": True, "include_log_monitor": False, "_system_config": WATCHFUL}
                nodes: Any = Nodes(initialize_head=True, head_node_args=head)
        try:
            yield Cluster(nodes.address, token, folder, nodes)
        finally:
            for node in [*nodes.worker_nodes, nodes.head_node]:
                nodes.remove_node(node, allow_graceful=False)
