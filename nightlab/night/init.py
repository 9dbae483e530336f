"""`nightlab init`: a new lab from the installed package."""

import re
from pathlib import Path

from nightlab.errors import LabError
from nightlab.night.repository import Repository
from nightlab.record.results import render
from nightlab.template import TEMPLATE

COPIED = ("train.py", "prepare.py", "program.md", "lab.yaml")
IGNORED = b".nightlab/\n.venv/\n__pycache__/\nrun.log\nreport.html\nprogress.png\n"


def init_lab(folder: Path, template: str = "gpt") -> None:
    if template.lower() not in ("gpt", "learner"):
        raise LabError(f"There is no template {template!r}. Choose gpt or learner.")
    files = {name: (TEMPLATE / name).read_bytes() for name in COPIED}
    if template.lower() == "learner":
        files |= {name: (TEMPLATE / "learner" / name).read_bytes() for name in ("train.py", "program.md")}
        files["lab.yaml"] = re.sub(rb"(?m)^vocabulary: \d+ ", b"vocabulary: bytes", files["lab.yaml"])
        # Its rows are scored one by one, and the 84 MB that CUDA's profile scores would pass the scoring limit.
        files["lab.yaml"] = files["lab.yaml"].replace(b"device: auto", b"device: cpu ")
    files |= {"results.tsv": render([]), ".gitignore": IGNORED}
    if taken := [name for name in (*files, ".git") if (folder / name).exists() or (folder / name).is_symlink()]:
        raise LabError(f"{folder} already has {', '.join(taken)}. Nothing was written: choose another folder.")
    folder.mkdir(parents=True, exist_ok=True)
    git = Repository(folder.resolve())
    git.run("init", "--initial-branch", "main")
    for name, content in files.items():
        (folder / name).write_bytes(content)
    git.run("add", "--force", *files)
    git.run("commit", "--message", "Start a lab")
