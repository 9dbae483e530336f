"""What a model does to answer one batch. Lives in the run's process.

A model that trains inside its first call, and is still after that, passes the replay. It differs from one
that compiles there only in what that call's time goes on.
"""

import re
import sys
import threading
import time
import traceback
from typing import Any, Self

import torch

COMPILERS = re.compile(  # their files
    r"torch/(_dynamo/convert_frame|_inductor/runtime/triton_heuristics|_inductor/cudagraph|jit/_)"
    r"|triton/(compiler|runtime/autotuner|runtime/build)|<frozen importlib"
)


class Effort:
    def __init__(self) -> None:
        self.idle_seconds = 0.0  # spent compiling, or not computing at all
        self.backward_passes = 0
        self._done, self._scorer = threading.Event(), threading.get_ident()
        self._sampler = threading.Thread(target=self._sample, args=(time.monotonic(), time.process_time()))

    def __enter__(self) -> Self:
        self._backward = torch.autograd.backward
        torch.autograd.backward = self._counted_backward
        self._sampler.start()
        return self

    def __exit__(self, *_: object) -> None:
        torch.autograd.backward = self._backward
        self._done.set()
        self._sampler.join()

    def _counted_backward(self, *arguments: Any, **named: Any) -> None:
        self.backward_passes += 1
        self._backward(*arguments, **named)

    def _sample(self, wall: float, cpu: float) -> None:
        is_last = False
        while not is_last:
            is_last = self._done.wait(0.02)
            seconds, computed = time.monotonic() - wall, time.process_time() - cpu
            wall, cpu = wall + seconds, cpu + computed
            self.idle_seconds += seconds if self._is_compiling() else max(0, seconds - computed)

    def _is_compiling(self) -> bool:
        files = (frame.f_code.co_filename for frame, _ in traceback.walk_stack(sys._current_frames()[self._scorer]))
        return any(map(COMPILERS.search, files))
