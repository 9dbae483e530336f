"""Messages between a run and its referee: JSON and one raw array, so that nothing received is executed."""

import json
import math
import socket
import struct
import time
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from nightlab.referee.outcome import Foul

CHANNEL_VARIABLE = "NIGHTLAB_REFEREE_SOCKET"
RULES_VARIABLE = "NIGHTLAB_RUN_RULES"
SIZES = struct.Struct("<II")
MAX_HEADER_BYTES = 2**16
MAX_ARRAY_BYTES = 2**30
DTYPES = {name: np.dtype(name) for name in ("uint16", "int64", "float32")}
GARBLED = "It sent the referee a garbled message. Use `prepare` as it is, from one process."


@dataclass(frozen=True)
class Message:
    kind: str
    fields: dict[str, Any]
    array: NDArray[Any]

    def number(self, name: str) -> float:
        value = self.fields.get(name)
        if not isinstance(value, int | float) or not 0 <= value < 2**53:
            raise Foul(GARBLED)
        return value


class Channel:
    """Raises EOFError once the other side has gone, and TimeoutError after the deadline."""

    def __init__(self, connection: socket.socket) -> None:
        self.deadline = math.inf  # on the monotonic clock
        self._socket = connection

    def send(self, kind: str, array: NDArray[Any] | None = None, **fields: object) -> None:
        array = np.empty(0, np.int64) if array is None else array
        header = json.dumps([kind, fields, array.dtype.name, array.shape]).encode()
        try:
            self._timed().sendall(SIZES.pack(len(header), array.nbytes) + header + array.tobytes())
        except ConnectionError:
            raise EOFError from None

    def receive(self) -> Message:
        header_size, array_size = SIZES.unpack(self._read(SIZES.size))
        if header_size > MAX_HEADER_BYTES or array_size > MAX_ARRAY_BYTES:
            raise Foul(GARBLED)
        header, body = self._read(header_size), self._read(array_size)
        try:
            kind, fields, dtype, shape = json.loads(header)
            return Message(str(kind), dict(fields), np.frombuffer(body, DTYPES[dtype]).reshape(shape))
        except (ValueError, TypeError, KeyError, RecursionError):
            raise Foul(GARBLED) from None

    def send_file(self, descriptor: int) -> None:
        try:
            socket.send_fds(self._timed(), [b"f"], [descriptor])
        except ConnectionError:
            raise EOFError from None

    def receive_file(self) -> int:
        return socket.recv_fds(self._timed(), 1, 1)[1][0]

    def _read(self, size: int) -> bytearray:
        buffer = bytearray(size)
        rest = memoryview(buffer)
        while rest:
            try:
                count = self._timed().recv_into(rest)
            except ConnectionError:
                count = 0
            if not count:
                raise EOFError
            rest = rest[count:]
        return buffer

    def _timed(self) -> socket.socket:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise TimeoutError
        self._socket.settimeout(None if left == math.inf else left)
        return self._socket
