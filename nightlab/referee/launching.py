"""Starts a script in a fresh folder and in the sandbox, when its turn on the device comes."""

import os
import shutil
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from nightlab.device import take_turn
from nightlab.files import remove_tree
from nightlab.process import Child
from nightlab.referee.arena import Arena
from nightlab.referee.compile_cache import CompileCache, plain_name
from nightlab.referee.kernels import fetch_kernels
from nightlab.referee.sandbox.launch import confining
from nightlab.referee.sandbox.policy import metal_folders, run_environment, run_policy
from nightlab.referee.wire import CHANNEL_VARIABLE, RULES_VARIABLE, Channel
from nightlab.template import TEMPLATE


@dataclass(frozen=True)
class Launched:
    process: Child
    channel: Channel
    folder: Path
    cache: CompileCache


@contextmanager
def launch(script: bytes, arena: Arena, **variables: str) -> Iterator[Launched]:
    with ExitStack() as stack:
        stack.callback(take_turn(arena.device).release)
        cache = stack.enter_context(CompileCache(arena.compiled, starts_empty=arena.split == "test"))
        folder = Path(f"{cache.folder}.run")  # always this one, so that the next run removes what a killed one left
        remove_tree(folder)
        folder.mkdir()
        stack.callback(remove_tree, folder)
        (folder / "train.py").write_bytes(script)
        shutil.copy(TEMPLATE / "prepare.py", folder)
        is_confined, kernels = arena.settings.sandbox == "on", arena.settings.cache / "kernels"
        launcher, env = _sandbox(arena, kernels, folder, cache) if is_confined else ([], {**os.environ})
        # Also with no sandbox, or a lapse in the network would change the kernel between two runs.
        if (arena.device.kind == "cuda" and fetch_kernels(script, kernels)) or is_confined:
            env |= {"KERNELS_CACHE": str(kernels), "HF_HUB_OFFLINE": "1"}
        ours, theirs = map(stack.enter_context, socket.socketpair())
        env |= arena.environment | cache.environment | variables | {CHANNEL_VARIABLE: str(theirs.fileno())}
        env.pop(RULES_VARIABLE, None)
        python = sys.executable.replace(sys.prefix, str(plain_name(Path(sys.prefix))), 1)
        command = [*launcher, python, "-u", "train.py"]
        process = stack.enter_context(Child(command, folder, env, pass_fds=[theirs.fileno()]))
        theirs.close()
        yield Launched(process, Channel(ours), folder, cache)


def _sandbox(arena: Arena, kernels: Path, folder: Path, cache: CompileCache) -> tuple[list[str], dict[str, str]]:
    """The words that go before the run's command, and its environment."""
    lab, kind = arena.lab, arena.device.kind  # the lab may lie in a system folder, such as /usr/src/app
    hidden = [*arena.private, *([lab.root] if lab.script.exists() else [])]
    written = [folder, cache.folder, *(metal_folders() if kind == "mps" else [])]
    policy = run_policy([arena.corpus.public, kernels], written, hidden, uses_cuda=kind == "cuda")
    return confining(policy), run_environment(os.environ, folder)
