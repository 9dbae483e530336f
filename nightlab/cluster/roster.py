"""Keeps a worker on each fitting device of the cluster, as nodes come and go."""

import contextlib
import itertools
import math
import threading
import time
from collections import Counter
from dataclasses import dataclass, field
from typing import Any

import ray

from nightlab.cluster.remote import RemoteWorker, Unfit, ask_software, check_software
from nightlab.device import Device
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.referee.arena import Arena
from nightlab.settings import Settings
from nightlab.text import note, one_line
from nightlab.workers.crew import Crew
from nightlab.workers.worker import Lost

STRAGGLERS_SECONDS = 10  # that the start waits for the other workers, once it has one
MOST_SETBACKS = 3  # workers in a row that did not start, before their node is rested
REST_SECONDS, MOST_NAMED = 60, 10


@dataclass
class Node:
    id: str
    name: str
    room: int  # for workers
    software: "ray.ObjectRef[dict[str, str]]"
    workers: dict[int, RemoteWorker] = field(default_factory=dict)  # by seat, starting or at work
    setbacks: int = 0
    rests_until: float = 0.0
    refusal: str = ""


class Roster:
    """One thread looks at the nodes each second, and each worker has a thread that sees it from start to end."""

    def __init__(self, crew: Crew, settings: Settings, lab: Lab) -> None:
        self._crew, self._lab, self._most = crew, lab, settings.workers or math.inf
        gpus = int(ray.cluster_resources().get("GPU", 0))
        self._kind = settings.device if settings.device != "auto" else "cuda" if gpus else "cpu"
        if self._kind == "mps":
            raise LabError("A cluster's workers use cuda or cpu, and not mps.")
        if self._kind == "cuda" and settings.ray is None and gpus < self._most:
            raise LabError(f"--workers {self._most} needs a GPU for each, and Ray finds {gpus} on this machine.")
        self._resource, self._amount = ("GPU", 1) if self._kind == "cuda" else ("CPU", settings.worker_cores or 1)
        self._nodes: dict[str, Node] = {}
        self._offers: dict[RemoteWorker, Device] = {}  # of those that have a device, until they are at work or gone
        self._employed: set[RemoteWorker] = set()
        self._arena: Arena | None = None
        self._lock, self._has_opened, self._is_closing = threading.Lock(), threading.Event(), threading.Event()
        self._threads = [threading.Thread(target=self._recruit, daemon=True)]
        self._threads[0].start()

    def choose_device(self, usual: str | None) -> Device:
        """The usual one if the cluster has it, else its commonest."""
        deadline = math.inf
        while not self._offers or (len(self._offers) < len(self._workers()) and time.monotonic() < deadline):
            self._crew.wait(0.1)
            deadline = min(deadline, time.monotonic() + STRAGGLERS_SECONDS) if self._offers else math.inf
        with self._lock:
            counts = Counter(map(str, self._offers.values()))
            return max(self._offers.values(), key=lambda each: (str(each) == usual, counts[str(each)]))

    def employ(self, arena: Arena) -> None:
        """Returns once the first workers have their data."""
        fitting = sum(str(device) == str(arena.device) for device in list(self._offers.values()))
        self._arena = arena
        self._has_opened.set()
        self._crew.wait_for_workers(math.inf)
        self._crew.wait_for_workers(STRAGGLERS_SECONDS, int(min(fitting, self._most)))

    def close(self) -> None:
        """No thread may be left inside Ray when it shuts down."""
        self._is_closing.set()
        self._has_opened.set()
        self._crew.dismiss()
        self._threads[0].join(1)
        for worker in self._workers():
            worker.end()
        deadline = time.monotonic() + 2
        for thread in self._threads:
            thread.join(max(0, deadline - time.monotonic()))

    def _workers(self) -> list[RemoteWorker]:
        with self._lock:
            return [worker for node in self._nodes.values() for worker in node.workers.values()]

    def _recruit(self) -> None:
        try:
            while not self._is_closing.is_set():
                nodes = [self._node_of(each) for each in ray.nodes() if each["Alive"] and self._room_in(each)]
                self._check_has_hope(nodes)
                self._threads[1:] = [thread for thread in self._threads[1:] if thread.is_alive()]
                self._fill([node for node in nodes if not node.refusal and time.monotonic() > node.rests_until])
                self._is_closing.wait(1)
        except LabError as error:
            self._crew.fail(error)
        except Exception as error:
            self._crew.fail(LabError(f"The Ray cluster has stopped answering: {one_line(str(error))}"))

    def _room_in(self, described: dict[str, Any]) -> int:
        return int(described["Resources"].get(self._resource, 0) // self._amount)

    def _node_of(self, described: dict[str, Any]) -> Node:
        if (key := described["NodeID"]) not in self._nodes:
            name = f"{described['NodeManagerHostname']}-{key[:4]}"
            with self._lock:
                self._nodes[key] = Node(key, name, self._room_in(described), ask_software(key))
        return self._nodes[key]

    def _check_has_hope(self, nodes: list[Node]) -> None:
        """A night that has lost its nodes waits for others."""
        if self._workers():
            return
        if not nodes and self._arena is None:
            need = "a GPU" if self._kind == "cuda" else f"enough CPUs ({self._amount}, by worker_cores)"
            raise LabError(f"The Ray cluster has no fitting worker: no node has {need}.")
        if nodes and all(node.refusal for node in nodes):
            reasons = (f"{node.name}: {node.refusal}" for node in nodes[:MOST_NAMED])
            raise LabError("\n".join(["The Ray cluster has no fitting worker.", *reasons]))

    def _fill(self, nodes: list[Node]) -> None:
        """Until the device is chosen, each node gets a worker whatever the limit, to show what it has."""
        count = len(self._workers())
        for node in sorted(nodes, key=lambda node: node.setbacks):
            while len(node.workers) < node.room and (count < self._most or not (self._arena or node.workers)):
                with self._lock:
                    seat = next(each for each in itertools.count() if each not in node.workers)
                    node.workers[seat] = RemoteWorker(f"{node.name}/{seat}", node.id, self._resource, self._amount)
                self._threads.append(threading.Thread(target=self._attend, args=(node, seat), daemon=True))
                self._threads[-1].start()
                count += 1

    def _attend(self, node: Node, seat: int) -> None:
        worker = node.workers[seat]
        try:
            check_software(node.software)
            self._put_to_work(node, worker)
        except Lost as loss:
            self._set_back(node, loss)
        except Exception as error:
            self._crew.fail(error)
        finally:
            with contextlib.suppress(Exception):  # Ray may be gone
                worker.end()
            with self._lock:
                del node.workers[seat]
                self._offers.pop(worker, None)
                self._employed.discard(worker)

    def _put_to_work(self, node: Node, worker: RemoteWorker) -> None:
        device, cache = worker.claim(self._kind, self._amount)
        with self._lock:
            self._offers[worker] = device
        self._has_opened.wait()
        if (arena := self._arena) is None or self._is_closing.is_set():
            return
        if str(device) != str(arena.device):
            raise Unfit(f"It has {device}, and scores from there can't be compared with those from {arena.device}.")
        with self._lock:
            if len(self._employed) >= self._most:
                return
            self._employed.add(worker)
        self._crew.private |= {cache}
        worker.prepare(arena, self._lab)
        node.setbacks = 0
        if self._crew.serve(worker):
            self._is_closing.wait()  # it keeps its broken device, or Ray would give that to the next worker
        if worker.failure:
            raise worker.failure

    def _set_back(self, node: Node, loss: Lost) -> None:
        node.setbacks += 1
        if self._is_closing.is_set() or node.refusal:
            return
        is_hopeless = node.setbacks >= MOST_SETBACKS * min(node.room, self._most)
        if isinstance(loss, Unfit) or (self._arena is None and is_hopeless):
            node.refusal = str(loss)
            note(f"Node {node.name} gets no more workers. {loss}")
            return
        if self._arena is None:
            note(f"A worker on {node.name} did not start, and is tried again. {loss}")
        node.software = ask_software(node.id)
        if is_hopeless:
            node.rests_until = time.monotonic() + REST_SECONDS
