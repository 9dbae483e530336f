"""What a model does to answer its first batch. Lives in the run's process.

A model that trains inside its first call, and is still after that, passes the replay. It differs from one
that compiles there only in what that call's time goes on.
"""

import contextlib
import re
import sys
import threading
import time
import traceback
from typing import NoReturn, Self

import psutil
import torch

from nightlab.referee.outcome import Foul

COMPILERS = re.compile(  # their files
    r"torch/(_dynamo/convert_frame|_inductor/runtime/triton_heuristics|_inductor/cudagraph|jit/_)"
    r"|triton/(compiler|runtime/autotuner|runtime/build)|<frozen importlib"
)


class Effort:
    def __init__(self) -> None:
        self.idle_seconds = 0.0  # spent compiling, or not computing at all
        self._done, self._scorer = threading.Event(), threading.get_ident()
        self._sampler = threading.Thread(target=self._sample, args=(time.monotonic(), _computed_seconds()))

    def __enter__(self) -> Self:
        self._backward, torch.autograd.backward = torch.autograd.backward, _refuse
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        torch.autograd.backward = self._backward
        self._done.set()
        self._sampler.join()

    def _sample(self, wall: float, cpu: float) -> None:
        is_last = False
        while not is_last:
            is_last = self._done.wait(0.1)
            seconds, computed = time.monotonic() - wall, _computed_seconds() - cpu
            wall, cpu = wall + seconds, cpu + computed
            self.idle_seconds += seconds if self._is_compiling() else max(0, seconds - max(0, computed))

    def _is_compiling(self) -> bool:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._current_frames()[self._scorer]))
        return any(map(COMPILERS.search, files))


def _computed_seconds() -> float:
    """By this process and all under it."""
    seconds = time.process_time()
    with contextlib.suppress(psutil.Error):  # one ended as we looked
        seconds += sum(psutil.Process().cpu_times()[2:4])
        seconds += sum(sum(child.cpu_times()[:4]) for child in psutil.Process().children(recursive=True))
    return seconds


def _refuse(*_: object, **__: object) -> NoReturn:
    raise Foul(
        "The model called backward() while it was scored. It must not learn then, from any text. "
        "A layer that adapts to its own row can use torch.autograd.grad."
    )
