"""The driver's end of a worker on Ray. It answers the questions of the far end, which is station.py."""

import functools
import tempfile
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import ray
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from nightlab.cluster.shipping import Shipment, held_out_piece, public_piece
from nightlab.cluster.station import Station
from nightlab.corpus.store import HeldOut
from nightlab.device import Device
from nightlab.lab import Lab
from nightlab.record.live import Training
from nightlab.referee.arena import Arena
from nightlab.referee.outcome import Outcome
from nightlab.text import last_lines, one_line
from nightlab.workers.worker import Job, Lost

SILENCE_SECONDS = 60  # a station speaks each second
# As it ends a worker, Ray would kill the run's warden, and with it the only thing that ends all of the run.
SPARE_CHILDREN = {"RAY_kill_child_processes_on_worker_exit": "0"}
# Ray must never start a worker again by itself, or a run could be made twice.
STATION: Any = ray.remote(max_restarts=0, max_task_retries=0, runtime_env={"env_vars": SPARE_CHILDREN})(Station)


class Unfit(Lost):
    """Another worker on the same node would fare no better."""


def _software_reader() -> Callable[[], dict[str, str]]:
    def software() -> dict[str, str]:
        """Nested, so that Ray sends its code: the node may have no nightlab, or one that lacks it."""
        import hashlib
        import importlib.metadata
        import importlib.util
        from pathlib import Path

        found = {}
        for name in ("nightlab", "torch"):
            try:
                found[name] = importlib.metadata.version(name)
            except importlib.metadata.PackageNotFoundError:
                found[name] = "missing"
        if (package := importlib.util.find_spec("nightlab")) and package.origin:  # checkouts share a version
            files = sorted(file for file in Path(package.origin).parent.rglob("*.py") if file.name != "train.py")
            found["nightlab"] += f" ({hashlib.sha256(b''.join(map(Path.read_bytes, files))).hexdigest()[:8]})"
        return found

    return software


OUR_SOFTWARE = _software_reader()()
SOFTWARE: Any = ray.remote(num_cpus=0)(_software_reader())


def ask_software(node: str) -> "ray.ObjectRef[dict[str, str]]":
    answer: ray.ObjectRef[dict[str, str]] = SOFTWARE.options(scheduling_strategy=_on(node)).remote()
    return answer


def check_software(answer: "ray.ObjectRef[dict[str, str]]") -> None:
    for name, theirs in _get(answer).items():
        if theirs != OUR_SOFTWARE[name]:
            raise Unfit(f"Its {name} is {theirs}, and this machine's is {OUR_SOFTWARE[name]}. Install the same.")


class RemoteWorker:
    def __init__(self, name: str, node: str, resource: str, amount: int) -> None:
        self.name = name
        self.failure: Lost | None = None
        self._training: Training | None = None
        needs = {"num_gpus": amount, "num_cpus": 0} if resource == "GPU" else {"num_cpus": amount}
        self._station = STATION.options(scheduling_strategy=_on(node), **needs).remote()

    def claim(self, kind: str, cores: int) -> tuple[Device, Path]:
        """Returns its device and its cache."""
        _get(self._station.begin.remote("claim", kind, cores))
        device, cache = self._follow()
        return device, cache

    def prepare(self, arena: Arena, lab: Lab) -> None:
        self._arena, self._lab = arena, lab
        settings, shipment = arena.settings.model_dump(), Shipment.of(arena.corpus)
        _get(self._station.begin.remote("prepare", settings, shipment, lab, arena.private))
        self._follow(public=functools.partial(public_piece, arena.corpus))

    def judge(self, job: Job) -> Outcome:
        has_begun = False
        with tempfile.TemporaryDirectory(dir=self._lab.incoming) as folder:
            weights = Path(folder, "weights")

            def receive(piece: bytes) -> None:
                with weights.open("ab") as file:
                    file.write(piece)

            def follow(training: Training | None) -> None:
                self._training = training and replace(training, description=job.description)
                if job.cancelled.is_set():
                    self._station.cancel.remote()

            def held_out(split: HeldOut, start: int) -> bytes:
                return held_out_piece(self._arena, split, start)

            try:
                _get(self._station.begin.remote("judge", job.script, job.seed, job.split))
                has_begun = True
                self._training = Training(job.description, "starting", 0, self._arena.settings.budget, [])
                wants = job.keeper.wants if job.keeper else lambda _: False
                outcome: Outcome = self._follow(progress=follow, held_out=held_out, wants=wants, weights=receive)
            except Lost as loss:
                self.failure = loss
                raise Lost(str(loss), in_a_run=has_begun and not isinstance(loss, Unfit)) from None
            finally:
                self._training = None
            if job.keeper and weights.exists():
                job.keeper.take(weights)
        return outcome

    def training(self) -> Training | None:
        return self._training

    def end(self) -> None:
        ray.kill(self._station)

    def _follow(self, progress: Callable[[Training | None], object] = id, **answers: Callable[..., object]) -> Any:
        """Until the station's task has its result."""
        answer = None
        while True:
            match _get(self._station.listen.remote(answer)):
                case "done", result:
                    return result
                case "failed", reason:
                    raise Unfit(reason)
                case "progress", training:
                    progress(training)
                    answer = None
                case question, *arguments:
                    answer = answers[question](*arguments)


def _on(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def _get(answer: "ray.ObjectRef[Any]") -> Any:
    try:
        return ray.get(answer, timeout=SILENCE_SECONDS)
    except ray.exceptions.GetTimeoutError:
        raise Lost(f"It has not answered for {SILENCE_SECONDS} s. Another job may hold its device.") from None
    except ray.exceptions.RayError as error:
        raise Lost(f"Ray says: {one_line(last_lines(str(error), 1), 200)}") from None
