"""Reads and rewrites the knobs in a script's source, without running it.

A knob is `name = value` at the top level or in a top-level class. Its value is a literal, a product or
power of numbers, or a call with one keyword for each kind of device, as in `by_device(cpu=2, cuda=8)`.
"""

import ast
import codecs
import re
import zlib
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from nightlab.errors import UNPARSABLE

Value = bool | int | float | str

LITERAL = re.compile(rb""""(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*'|[\w.+-]+(?: *\*\*? *[\w.+-]+)?""")


class Place(NamedTuple):
    start: int
    end: int
    value: Value


def read_knobs(script: bytes, device: str) -> dict[str, Value]:
    return {name: place.value for name, place in _find(script, device).items()}


def write_knobs(script: bytes, device: str, changes: Mapping[str, Value]) -> bytes:
    places = _find(script, device)
    for name in sorted(changes, key=places.__getitem__, reverse=True):
        value = changes[name]
        literal = f'"{value}"' if isinstance(value, str) and value.isalnum() else repr(value)
        script = script[: places[name].start] + literal.encode() + script[places[name].end :]
    return script


@dataclass(frozen=True)
class Stencil:
    """Reads some knobs from the relatives of one script, by the text before each: far faster than parsing them."""

    leads: tuple[tuple[str, bytes], ...]

    @classmethod
    def cut(cls, script: bytes, device: str, names: Collection[str]) -> "Stencil":
        places, leads, at = _find(script, device), [], 0
        for name in sorted(names, key=places.__getitem__):
            before = script[at : places[name].start]
            start = before.rfind(b"\n")
            while start > 0 and before.find(before[start:]) < start:  # an earlier line starts alike
                start = before.rfind(b"\n", 0, start)
            leads.append((name, before[max(start, 0) :]))
            at = places[name].end
        return cls(tuple(leads))

    def read(self, script: bytes) -> tuple[dict[str, Value], int]:
        """The knobs that it finds, and a checksum of everything else."""
        knobs, code, at = {}, 0, 0
        for name, lead in self.leads:
            start = script.find(lead, at)
            found = LITERAL.match(script, start + len(lead)) if start >= 0 else None
            if found and (value := _literal(found[0])) is not None:
                knobs[name], code, at = value, zlib.crc32(script[at : found.start()], code), found.end()
        return knobs, zlib.crc32(script[at:], code)


@lru_cache(maxsize=4096)
def _literal(source: bytes) -> Value | None:
    try:
        return _evaluate(ast.parse(source, mode="eval").body)
    except UNPARSABLE:
        return None


@lru_cache(maxsize=4)  # a proposal reads and writes the incumbent, which seldom changes
def _find(script: bytes, device: str) -> Mapping[str, Place]:
    try:
        top = ast.parse(script).body
    except UNPARSABLE:
        return {}
    in_classes = [line for each in top if isinstance(each, ast.ClassDef) for line in each.body]
    # Columns are counted from after any byte order mark.
    line_starts = [3 * script.startswith(codecs.BOM_UTF8), *accumulate(map(len, script.splitlines(keepends=True)))]
    found = {}
    for statement in [*in_classes, *top]:
        match statement:
            case ast.Assign([ast.Name(name)], node) | ast.AnnAssign(ast.Name(name), _, ast.expr() as node):
                if isinstance(node, ast.Call):
                    by_device = {keyword.arg: keyword.value for keyword in node.keywords}
                    node = by_device.get(device) or by_device.get("cpu") or node
                if (value := _evaluate(node)) is not None:
                    assert node.end_lineno is not None and node.end_col_offset is not None
                    start = line_starts[node.lineno - 1] + node.col_offset
                    found[name.lower()] = Place(start, line_starts[node.end_lineno - 1] + node.end_col_offset, value)
    return found


def _evaluate(node: ast.expr) -> Value | None:
    match node:
        case ast.Constant(bool() | int() | float() | str() as value):
            return value
        case ast.UnaryOp(ast.USub(), ast.Constant(int() | float() as number)):
            return -number
        case ast.BinOp(ast.Constant(int() as base), ast.Pow(), ast.Constant(int() as power)) if power < 64:
            return int(base**power)
        case ast.BinOp(ast.Constant(int() | float() as a), ast.Mult(), ast.Constant(int() | float() as b)):
            return a * b
    return None
