"""Git, through plumbing alone: the user's HEAD, index, files, hooks and signing are never involved."""

import os
import re
import shutil
import tempfile
from difflib import SequenceMatcher
from functools import lru_cache
from pathlib import Path

from nightlab.errors import LabError
from nightlab.text import last_lines

SCRIPT = "train.py"
IDENTITY = {
    f"GIT_{role}_{field}": value
    for role in ("AUTHOR", "COMMITTER")
    for field, value in (("NAME", "nightlab"), ("EMAIL", "nightlab@localhost"))
}
CONFIG = (
    *("core.hooksPath=" + os.devnull, "core.fsmonitor=false", "core.splitIndex=false", "commit.gpgSign=false"),
    "core.fsync=loose-object,reference",  # the ledger must not name a commit that a power cut has lost
    *("core.filesRefLockTimeout=2000", "reftable.lockTimeout=2000"),  # a lock that is held for longer is stale
)
LOCK_IN_THE_WAY = re.compile(r"Unable to create '(.+\.lock)': File exists")


def restore_command(commit: str) -> str:
    """What a user types to get that commit's train.py."""
    return f"git restore --source {commit[:12]} {SCRIPT}"


def _merge_by_line(base: bytes, ours: bytes, theirs: bytes, insist: bool) -> bytes | None:
    """To git, changes to neighbouring lines clash, and knobs are neighbours."""
    versions = [each.splitlines(keepends=True) for each in (base, ours, theirs)]
    changes = (SequenceMatcher(None, versions[0], each, autojunk=False).get_opcodes() for each in versions[1:])
    if any(change[1:3] != change[3:] for each in changes for change in each):  # a line has moved
        return None
    lines = list(zip(*versions, strict=True))
    if not insist and any(len(set(line)) == 3 for line in lines):
        return None
    return b"".join(our if their == old else their for old, our, their in lines)


class Repository:
    def __init__(self, folder: Path) -> None:
        if not shutil.which("git"):
            raise LabError("A lab needs git, and it is not on the PATH.")
        from git import Git  # which fails to import without the program

        self._folder, self._git = folder, Git(folder)
        self.read = lru_cache(maxsize=16)(self._read)

    @property
    def folder(self) -> Path:
        """Where git keeps its objects."""
        return (self._folder / self._word("rev-parse", "--git-common-dir")).resolve()

    def run(self, *arguments: str, stdin: bytes = b"", **env: str) -> bytes:
        from git import GitCommandError

        command = ["git", *(word for setting in CONFIG for word in ("-c", setting)), *arguments]
        with tempfile.TemporaryFile() as source:
            source.write(stdin)
            source.seek(0)
            try:
                output = self._git.execute(
                    command, source, env=IDENTITY | env, stdout_as_string=False, strip_newline_in_stdout=False
                )
            except GitCommandError as error:
                raise LabError(f"git {arguments[0]} failed: {last_lines(error.stderr, 10).strip()}") from None
        return bytes(output)

    def _word(self, *arguments: str, stdin: bytes = b"", **env: str) -> str:
        return os.fsdecode(self.run(*arguments, stdin=stdin, **env)).rstrip("\n")

    def _answer(self, *question: str) -> str | None:
        """None where git says no by failing."""
        try:
            return self._word(*question)
        except LabError:
            return None

    def find(self, revision: str) -> str | None:
        return self._answer("rev-parse", "--verify", "--quiet", "--end-of-options", revision)

    def commit_named(self, revision: str) -> str:
        self.run("rev-parse", "--git-dir")
        commit = self.find(revision + "^{commit}")
        if commit is None or self.find(f"{commit}:./{SCRIPT}") is None:
            raise LabError(f"{revision} is not a commit that holds this lab's train.py. Commit train.py first.")
        return commit

    def script_in(self, commit: str) -> str:
        """The blob of that commit's train.py."""
        return self._word("rev-parse", f"{commit}:./{SCRIPT}")

    def _read(self, blob: str) -> bytes:
        return self.run("cat-file", "blob", blob)

    def store(self, script: bytes) -> str:
        return self._word("hash-object", "-w", "--stdin", "--path", SCRIPT, stdin=script)

    def commit(self, parent: str, blob: str, message: str) -> str:
        """A child of `parent` with this train.py."""
        path = self._word("rev-parse", "--show-prefix") + SCRIPT
        mode = self._word("ls-tree", parent, "--", SCRIPT).split()[0]
        with tempfile.TemporaryDirectory() as folder:
            index = str(Path(folder, "index"))
            self.run("read-tree", parent, GIT_INDEX_FILE=index)
            entry = os.fsencode(f"{mode} {blob}\t{path}\0")
            self.run("update-index", "-z", "--index-info", stdin=entry, GIT_INDEX_FILE=index)
            tree = self._word("write-tree", GIT_INDEX_FILE=index)
        return self._word("commit-tree", tree, "-p", parent, stdin=message.encode() + b"\n")

    def pin(self, tag: str, commit: str) -> None:
        """Keeps a commit reachable, whatever becomes of the branch."""
        self._update_ref(f"refs/nightlab/{tag}/{commit}", commit)

    def _update_ref(self, *arguments: str) -> None:
        try:
            self.run("update-ref", *arguments)
        except LabError as error:
            if not (stale := LOCK_IN_THE_WAY.search(str(error))):
                raise
            (self._folder / stale[1]).unlink(missing_ok=True)
            self.run("update-ref", *arguments)

    def merge(self, base: bytes, ours: bytes, theirs: bytes, insist: bool = False) -> bytes | None:
        """Both changes to `base`. If they clash: None, or with `insist`, their side of each clash."""
        if base == ours:
            return theirs
        merged = self._merge_file(base, ours, theirs) or _merge_by_line(base, ours, theirs, insist)
        return merged or (self._merge_file(base, ours, theirs, "--theirs") if insist else None)

    def _merge_file(self, base: bytes, ours: bytes, theirs: bytes, *options: str) -> bytes | None:
        with tempfile.TemporaryDirectory() as folder:
            files = {str(Path(folder, name)): each for name, each in zip("abc", (ours, base, theirs), strict=True)}
            for name, content in files.items():
                Path(name).write_bytes(content)
            try:
                return self.run("merge-file", "--stdout", "--quiet", *options, *files)
            except LabError:
                return None

    def advance(self, branch: str, commit: str) -> str:
        """Fast-forwards the branch. Returns why not, if that would move a HEAD or drop the user's commits."""
        ref = f"refs/heads/{branch}"
        tip = self.find(ref)
        if tip == commit:
            return ""
        if f"branch {ref}" in self._word("worktree", "list", "--porcelain").splitlines():
            return "it is checked out"
        if tip and self._answer("merge-base", "--is-ancestor", tip, commit) is None:
            return "it has commits from outside this night"
        self._update_ref(ref, commit, tip or "")
        return ""

    def files(self) -> list[Path]:
        """Those that git tracks or would offer to."""
        names = self.run("ls-files", "-z", "--cached", "--others", "--exclude-standard").split(b"\0")
        return [self._folder / os.fsdecode(name) for name in names if name]
