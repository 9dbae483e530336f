"""Ray on this machine, on loopback, as a process of its own so that a warden can end all of it."""

import json
import os
import secrets
import signal
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from unittest import mock

from nightlab.errors import LabError
from nightlab.files import write_atomically
from nightlab.process import Child, passing_folder
from nightlab.text import last_lines

# Ray reads these as it is imported.
QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_AUTO_CONNECT": "0", "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0"}
LOOPBACK = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # despite its name, it holds on Linux too
LEAN = {
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_memory_monitor_refresh_ms": "0",  # it would kill the worker, where the referee ends only the run
}
STORE_BYTES, START_SECONDS = 2**28, 120


def new_token(file: Path) -> dict[str, str]:
    """Returns the variables under which Ray requires it."""
    file.touch(0o600)
    file.write_text(secrets.token_hex(32))
    return {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN_PATH": str(file)}


@contextmanager
def local_ray(env: Mapping[str, str], **resources: int) -> Iterator[str]:
    """Yields its address. Ray counts whichever of `num_cpus` and `num_gpus` is not given."""
    with passing_folder("nightlab-ray-", Path("/tmp")) as folder:  # TMPDIR may be too long for a socket's name
        command = [sys.executable, "-P", "-m", __name__, str(folder), json.dumps(resources)]
        with Child(command, folder, {**env, **QUIET, **LOOPBACK, **LEAN}) as head:
            deadline = time.monotonic() + START_SECONDS
            while not (folder / "address").exists():
                with suppress(TimeoutError):
                    head.wait(0.05)
                    raise LabError(f"Ray did not start: {last_lines(head.log.text(), 5)}")
                if time.monotonic() > deadline:
                    raise LabError(f"Ray had not started after {START_SECONDS} s.")
            yield (folder / "address").read_text()


def without_api_server() -> AbstractContextManager[object]:
    """With both the dashboard and the statistics off, it would still call the clouds' metadata addresses.

    Ray has no switch for it. Should the method be renamed, this raises and nothing is started.
    """
    return mock.patch("ray._private.node.Node.start_api_server")


def main(folder: str, resources: str) -> None:
    os.environ.pop("RAY_ADDRESS", None)
    import ray

    with without_api_server():
        counts = json.loads(resources)
        ray.init("local", include_dashboard=False, object_store_memory=STORE_BYTES, _temp_dir=folder, **counts)
    write_atomically(Path(folder, "address"), ray.get_runtime_context().gcs_address.encode())
    signal.pause()


if __name__ == "__main__":
    main(*sys.argv[1:])
