"""What git ignores in a folder of data."""

import os
import subprocess
import tempfile

ANY_NAME = "nightlab-any-name"


def git_ignored(folder: str) -> set[str]:
    """The ignored paths in it. Rules that would ignore all of it only keep the data out of git, and don't count."""
    ignored = _ask(folder)
    if ignored is None:  # the folder's own .gitignore files still hold, as if it were a repository
        with tempfile.TemporaryDirectory() as scratch:
            _git(scratch, "init", "--bare", "--template=")
            ignored = _ask(folder, f"--git-dir={scratch}", "--work-tree=.")
    return ignored or set()


def _ask(folder: str, *options: str) -> set[str] | None:
    if _git(folder, *options, "check-ignore", ANY_NAME).returncode != 1:  # 0 is ignored, and 128 no repository
        return None
    listed = _git(folder, *options, "ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")
    return {f"{folder}/{name.rstrip('/')}" for name in os.fsdecode(listed.stdout).split("\0") if name}


def _git(folder: str, *arguments: str) -> subprocess.CompletedProcess[bytes]:
    # A hook's variables would name another repository, and a downloaded one's fsmonitor is a command to run.
    inherited = {"GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR"}
    environment = {name: value for name, value in os.environ.items() if name not in inherited}
    command = ["git", "-c", "core.fsmonitor=false", *arguments]
    return subprocess.run(command, cwd=folder, env=environment, stdin=subprocess.DEVNULL, capture_output=True)
