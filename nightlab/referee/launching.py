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
from nightlab.referee.sandbox.policy import run_environment, run_policy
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
        launcher, env = (
            _sandbox(script, arena, folder, cache) if arena.settings.sandbox == "on" else ([], {**os.environ})
        )
        ours, theirs = map(stack.enter_context, socket.socketpair())
        env |= arena.environment | cache.environment | variables | {CHANNEL_VARIABLE: str(theirs.fileno())}
        env.pop(RULES_VARIABLE, None)
        python = sys.executable.replace(sys.prefix, str(plain_name(Path(sys.prefix))), 1)
        command = [*launcher, python, "-u", "train.py"]
        process = stack.enter_context(Child(command, folder, env, pass_fds=[theirs.fileno()]))
        theirs.close()
        yield Launched(process, Channel(ours), folder, cache)


def _sandbox(script: bytes, arena: Arena, folder: Path, cache: CompileCache) -> tuple[list[str], dict[str, str]]:
    """The words that go before the run's command, and its environment."""
    kernels, uses_cuda = arena.settings.cache / "kernels", arena.device.kind == "cuda"
    if uses_cuda:
        fetch_kernels(script, kernels)
    lab = arena.lab  # it may lie in a system folder, such as /usr/src/app
    hidden = [*arena.private, *([lab.root] if lab.script.exists() else [])]
    policy = run_policy([arena.corpus.public, kernels], [folder, cache.folder], hidden, uses_cuda)
    offline = {"KERNELS_CACHE": str(kernels), "HF_HUB_OFFLINE": "1"}
    return confining(policy), run_environment(os.environ, folder) | offline
