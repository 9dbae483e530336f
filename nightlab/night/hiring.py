"""The crew that the settings ask for, and the arena that its workers share."""

import importlib.util
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager

from nightlab.device import device_kind, keep_to_cores, share_of_cores
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.referee.arena import Arena, open_arena
from nightlab.settings import Settings
from nightlab.workers.crew import Crew
from nightlab.workers.worker import LocalWorker

TIDYING_SECONDS = 2  # for a cancelled run; one that still waits for the device has nothing to tidy


def open_crew(settings: Settings, lab: Lab, usual_device: str | None) -> AbstractContextManager[tuple[Arena, Crew]]:
    """`usual_device` is chosen from a cluster that has several kinds."""
    if not is_on_ray(settings):
        return _alone(settings, lab)
    if importlib.util.find_spec("ray") is None:
        raise LabError("--workers and --ray need Ray, which is not installed. Add it: pip install 'nightlab[ray]'")
    from nightlab.cluster.connection import open_cluster

    return open_cluster(settings, lab, usual_device)


def is_on_ray(settings: Settings) -> bool:
    return settings.ray is not None or (settings.workers or 1) > 1


@contextmanager
def _alone(settings: Settings, lab: Lab) -> Iterator[tuple[Arena, Crew]]:
    if settings.worker_cores and device_kind(settings.device) == "cpu":
        keep_to_cores(share_of_cores(1, settings.worker_cores)[0])
    arena, crew = open_arena(settings, lab), Crew()
    thread = threading.Thread(target=crew.serve, args=(LocalWorker(arena),), daemon=True)
    thread.start()
    try:
        with crew.cancelling():
            crew.wait_for_workers(60)
            yield arena, crew
    finally:
        crew.dismiss()
        thread.join(TIDYING_SECONDS)
