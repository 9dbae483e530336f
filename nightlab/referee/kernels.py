"""Fetches the Hub kernels that a script names, since the run itself has no network."""

import ast
import json
import os
import re
import sys
from functools import cache
from pathlib import Path

from nightlab.errors import UNPARSABLE
from nightlab.process import Child
from nightlab.text import last_lines, note

REPOSITORY = re.compile(r"[\w.-]+/[\w.-]+")
MAX_KERNELS, MAX_SECONDS = 8, 600
# It only downloads, and only from publishers that the Hub trusts. In a child, as it imports torch.
FETCH = "import json, sys, kernels; kernels.install_kernel(sys.argv[1], **json.loads(sys.argv[2]))"


def fetch_kernels(script: bytes, folder: Path) -> bool:
    """Says whether it names any."""
    for repository, version in (named := kernels_named(script)[:MAX_KERNELS]):
        _fetch(repository, version, folder)
    return bool(named)


def kernels_named(script: bytes) -> list[tuple[str, str]]:
    """Each repository with its version, as JSON. Where a variable names it, every string that could be one."""
    try:
        nodes = list(ast.walk(ast.parse(script)))
    except UNPARSABLE:
        return []
    found = set()
    for call in nodes:
        if isinstance(call, ast.Call) and ast.unparse(call.func).endswith("get_kernel"):
            literal = {each.arg: each.value.value for each in call.keywords if isinstance(each.value, ast.Constant)}
            version = {name: literal[name] for name in ("version", "revision") if name in literal}
            names = _repositories(list(ast.walk(call))) or _repositories(nodes)
            found |= {(name, json.dumps(version, default=str)) for name in names if version}
    return sorted(found)


def _repositories(nodes: list[ast.AST]) -> list[str]:
    strings = (node.value for node in nodes if isinstance(node, ast.Constant) and isinstance(node.value, str))
    return [each for each in strings if REPOSITORY.fullmatch(each)]


@cache  # once a night, so that the kernel does not change between two runs
def _fetch(repository: str, version: str, folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    command = [sys.executable, "-P", "-c", FETCH, repository, version]
    try:
        with Child(command, folder, {**os.environ, "KERNELS_CACHE": str(folder)}) as fetching:
            failure = last_lines(fetching.log.text(), 1) if fetching.wait(MAX_SECONDS) else ""
    except TimeoutError:
        failure = f"it took more than {MAX_SECONDS} s"
    if failure:
        note(f"The kernel {repository} can't be fetched, so runs have only an earlier copy, if any: {failure}")
