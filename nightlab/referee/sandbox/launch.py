"""Turns what a command may touch into the words to put before it: Landlock on Linux, Seatbelt on macOS."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

SEATBELT = "/usr/bin/sandbox-exec"
MACOS_USER_AREAS = ("/Users", "/Volumes", "/private/tmp", "/private/var/folders", "/private/var/root")


@dataclass(frozen=True)
class Policy:
    """Of a readable and a hidden folder, the inner one decides. Paths are resolved."""

    read: Sequence[Path]
    write: Sequence[Path]
    hidden: Sequence[Path]
    listed: Sequence[Path] = ()  # folders whose names can be seen, and not their files


def confining(policy: Policy) -> list[str]:
    if sys.platform == "darwin":
        return [SEATBELT, "-p", seatbelt_profile(policy)]
    return _landlock(list(carve(policy.read, policy.hidden)), policy.write, policy.listed, reading_only=False)


def hiding(hidden: Sequence[Path]) -> list[str]:
    """For an agent, which needs the network and its own files: only these become unreadable."""
    if sys.platform == "darwin":
        return [SEATBELT, "-p", "(version 1)(allow default)" + _rules("deny file-read-data", hidden)]
    return _landlock(list(carve([Path("/"), Path(sys.prefix).resolve()], hidden)), [], [], reading_only=True)


def carve(allowed: Iterable[Path], hidden: Sequence[Path]) -> Iterator[Path]:
    """Landlock can only allow, so a folder that holds a hidden path is allowed child by child."""
    for path in allowed:
        if path in hidden:
            continue
        if not any(each.is_relative_to(path) for each in hidden):
            yield path
            continue
        try:
            children = [child for child in path.iterdir() if not child.is_symlink()]  # a link's target decides
        except OSError:
            children = []
        yield from carve(children, hidden)


def _landlock(read: Sequence[Path], write: Sequence[Path], listed: Sequence[Path], reading_only: bool) -> list[str]:
    """One word for each path, as Linux limits a single argument to 128 KB."""
    rules = [f"{right}{path}" for right, paths in zip("rwl", (read, write, listed), strict=True) for path in paths]
    mode = "reading" if reading_only else "all"
    return [sys.executable, "-I", "-S", str(Path(__file__).with_name("linux.py")), mode, *rules, "--"]


def seatbelt_profile(policy: Policy) -> str:
    """Later rules win, so those about reading go from the outermost folder to the innermost."""
    readable = [(path, "allow") for path in (*policy.read, *policy.write)]
    unreadable = [(path, "deny") for path in (*map(Path, MACOS_USER_AREAS), *policy.hidden)]
    by_depth = sorted(readable + unreadable, key=lambda rule: len(rule[0].parts))
    return "".join(
        [
            "(version 1)(allow default)(deny network*)(deny file-write*)(deny appleevent-send)(deny lsopen)",
            "(deny signal)(allow signal (target same-sandbox))(deny ipc-sysv*)",
            '(deny mach-lookup (global-name "com.apple.SecurityServer") (global-name-prefix "com.apple.pasteboard"))',
            _rules("allow file-write*", policy.write),
            *(_rules(f"{verb} file-read-data", [path]) for path, verb in by_depth),
            _rules("allow file-read-data", policy.listed, "literal"),
        ]
    )


def _rules(action: str, paths: Sequence[Path], extent: str = "subpath") -> str:
    return "".join(f"({action} ({extent} {json.dumps(str(path), ensure_ascii=False)}))" for path in paths)
