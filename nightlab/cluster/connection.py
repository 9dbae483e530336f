"""Starts Ray or joins a cluster, for as long as a command lasts."""

import contextlib
import ipaddress
import logging
import os
import signal
import socket
import sys
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from nightlab.cluster.head import LOOPBACK, QUIET, local_ray, new_token
from nightlab.device import device_kind, share_of_cores
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.referee.arena import Arena, open_arena
from nightlab.settings import Settings
from nightlab.text import note, one_line
from nightlab.workers.crew import Crew

CONNECT_SECONDS = 5


@contextlib.contextmanager
def open_cluster(settings: Settings, lab: Lab, usual_device: str | None) -> Iterator[tuple[Arena, Crew]]:
    with contextlib.ExitStack() as stack:
        if settings.ray is None:
            settings = _shared_out(settings)
            address = stack.enter_context(_started(settings, lab))
        else:
            address = _checked(settings.ray)
        stack.enter_context(_joined(address))
        from nightlab.cluster.roster import Roster

        crew = Crew()
        crew.private |= {Path(os.environ.get("RAY_AUTH_TOKEN_PATH", Path.home() / ".ray")).resolve()}
        roster = stack.enter_context(contextlib.closing(Roster(crew, settings, lab)))
        stack.enter_context(crew.cancelling())
        arena = open_arena(settings, lab, roster.choose_device(usual_device))
        roster.employ(arena)
        note(f"workers: {crew.size}, on Ray at {address}")
        yield arena, crew


def _shared_out(settings: Settings) -> Settings:
    """With this machine's kind of device, and on a CPU, each worker's part of it."""
    kind, cores = device_kind(settings.device), settings.worker_cores
    if kind == "mps":
        raise LabError("This machine has one Apple GPU, so it takes one worker.")
    if kind == "cpu":
        cores = len(share_of_cores(settings.workers or 1, cores)[0])
    return settings.model_copy(update={"device": kind, "worker_cores": cores})


def _started(settings: Settings, lab: Lab) -> contextlib.AbstractContextManager[str]:
    os.environ.pop("RAY_AUTH_TOKEN", None)  # it would outrank the file
    os.environ.update(new_token(lab.state / "ray.token") | LOOPBACK)
    env = {**os.environ, "NIGHTLAB_CACHE": str(settings.cache)}
    if settings.device == "cuda":
        return local_ray(env)
    return local_ray(env, num_cpus=(settings.workers or 1) * (settings.worker_cores or 1), num_gpus=0)


def _checked(address: str) -> str:
    """Ray itself takes minutes to give up on an address."""
    try:
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port) or parts.netloc != address:
            raise ValueError
    except ValueError:
        raise LabError(f"--ray is {address!r}. Give the HOST:PORT that `ray start --head` printed.") from None
    try:
        with socket.create_connection((parts.hostname, parts.port), CONNECT_SECONDS) as connection:
            is_loopback = ipaddress.ip_address(connection.getpeername()[0]).is_loopback
    except OSError as error:
        raise LabError(f"No Ray cluster answers at {address}: {error}") from None
    os.environ.update(LOOPBACK if is_loopback else {})
    if os.environ.setdefault("RAY_AUTH_MODE", "token").lower() != "token":
        note("Ray's authentication is off, so whoever can reach the cluster, an agent too, can run code on it.")
    return address


@contextlib.contextmanager
def _joined(address: str) -> Iterator[None]:
    os.environ.update(QUIET, RAY_NUM_REDIS_GET_RETRIES="2", RAY_py_gcs_connect_timeout_s=str(CONNECT_SECONDS))
    import ray

    on_termination = signal.getsignal(signal.SIGTERM)
    try:
        # Ray puts this folder on the workers' sys.path, and a run may read what is there.
        with contextlib.chdir(sys.prefix):
            ray.init(address, logging_level=logging.CRITICAL, log_to_driver=False)
    except ray.exceptions.AuthenticationError:
        raise LabError(
            f"The Ray cluster at {address} needs its token. Put it in ~/.ray/auth_token, or name its file in "
            "RAY_AUTH_TOKEN_PATH. For a cluster that has none, set RAY_AUTH_MODE=disabled."
        ) from None
    except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise LabError(
            f"Can't join a Ray cluster at {address}. This machine must be one of its nodes, with the same Python "
            f"and Ray. {one_line(str(error.__cause__ or error), 500)}"
        ) from None
    finally:
        signal.signal(signal.SIGTERM, on_termination)  # Ray's would exit without a summary
    try:
        yield
    finally:
        ray.shutdown()
