"""Tries each protection from inside the real sandbox, on a file and a socket of our own."""

import os
import socket
import subprocess
import sys
import tempfile
from functools import cache
from pathlib import Path

from nightlab.referee.sandbox.launch import confining
from nightlab.referee.sandbox.policy import run_policy

PROTECTIONS = {
    "reading": "read your files",
    "writing": "change your files",
    "network": "use the network",
    "environment": "read other processes' environment variables",
    "signals": "send signals to other processes",
}
ATTEMPTS = """
import os, socket, sys
outside, port, supervisor = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
open("inside", "w").close()
for name, attempt in {
    "reading": lambda: open(outside),
    "writing": lambda: open(outside, "a"),
    "network": lambda: socket.socket().connect(("127.0.0.1", port)),
    "environment": lambda: open(f"/proc/{supervisor}/environ", "rb").read(),
    "signals": lambda: os.kill(supervisor, 0),
}.items():
    try:
        attempt()
    except PermissionError:
        print(name)
    except OSError:
        pass
"""


@cache
def protections() -> tuple[str, ...]:
    """The names of those that hold on this machine."""
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.NamedTemporaryFile() as outside,
        socket.create_server(("127.0.0.1", 0)) as server,
    ):
        launcher = confining(run_policy([], [Path(folder)], [Path(outside.name)], uses_cuda=False))
        arguments = [outside.name, str(server.getsockname()[1]), str(os.getpid())]
        command = [*launcher, sys.executable, "-I", "-S", "-c", ATTEMPTS, *arguments]
        return tuple(subprocess.run(command, cwd=folder, capture_output=True, text=True).stdout.split())
