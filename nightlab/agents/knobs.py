"""Reads and rewrites the knobs in a script's source, without running it.

A knob is `name = value` at the top level or in a top-level class. Its value is a literal, a product or
power of numbers, or a call with one keyword for each kind of device, as in `by_device(cpu=2, cuda=8)`.
"""

import ast
from collections.abc import Mapping

Value = bool | int | float | str


def read_knobs(script: bytes, device: str) -> dict[str, Value]:
    return {name: value for name, (_, value) in _find(script, device).items()}


def write_knobs(script: bytes, device: str, changes: Mapping[str, Value]) -> bytes:
    for name, value in changes.items():
        node, _ = _find(script, device)[name]
        lines = script.splitlines(keepends=True)
        assert node.end_lineno is not None and node.end_col_offset is not None
        start = sum(map(len, lines[: node.lineno - 1])) + node.col_offset
        end = sum(map(len, lines[: node.end_lineno - 1])) + node.end_col_offset
        literal = f'"{value}"' if isinstance(value, str) and value.isalnum() else repr(value)
        script = script[:start] + literal.encode() + script[end:]
    return script


def _find(script: bytes, device: str) -> dict[str, tuple[ast.expr, Value]]:
    try:
        top = ast.parse(script).body
    except (SyntaxError, ValueError):
        return {}
    in_classes = [line for each in top if isinstance(each, ast.ClassDef) for line in each.body]
    found = {}
    for statement in [*in_classes, *top]:
        match statement:
            case ast.Assign([ast.Name(name)], node) | ast.AnnAssign(ast.Name(name), _, ast.expr() as node):
                if isinstance(node, ast.Call):
                    by_device = {keyword.arg: keyword.value for keyword in node.keywords}
                    node = by_device.get(device) or by_device.get("cpu") or node
                if (value := _evaluate(node)) is not None:
                    found[name.lower()] = (node, value)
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
