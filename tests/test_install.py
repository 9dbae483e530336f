"""nightlab as a newcomer meets it: installed elsewhere, and examined by `doctor`."""

import os
import shutil
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from conftest import ROOT, SCRIPT, documents, nightlab, rows

# The system's, if it is the same version: root's own Python is often closed to other users.
PYTHON = shutil.which("python{}.{}".format(*sys.version_info), path="/usr/bin") or sys.executable


def test_a_wheel_works_outside_the_checkout_in_an_odd_path_and_without_root(tmp_path):
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "--no-build-isolation", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True)
    with tempfile.TemporaryDirectory(prefix="mön lab ", dir="/tmp") as name:
        home = Path(name)
        subprocess.run([PYTHON, "-m", "venv", "--without-pip", home / "my venv"], check=True)
        python = home / "my venv/bin/python"
        install = [sys.executable, "-m", "pip", "--python", python, "install", "-q", "--no-deps", "--no-index"]
        subprocess.run([*install, *tmp_path.glob("*.whl")], check=True)
        (packages,) = home.glob("my venv/lib/*/site-packages")
        (packages / "dependencies.pth").write_text(site.getsitepackages()[0])
        (home / "données.txt").write_text("\n\n".join(documents(3000)))
        (home / "instant.py").write_text(SCRIPT)
        user = {}
        if os.geteuid() == 0:
            subprocess.run(["chown", "-Rh", "65534", home], check=True)
            user = {"user": 65534, "extra_groups": []}
        env = {"HOME": name, "PATH": f"{python.parent}:/usr/bin:/bin", "NIGHTLAB_DATA": str(home / "données.txt")}
        steps = """
            nightlab init 'le lab' && cd 'le lab' && cp ../instant.py train.py
            git -c user.name=U -c user.email=u@example.org commit -qam Instant
            python -c 'import nightlab; print(nightlab.__file__)'
            nightlab run --device cpu --experiments 1 --agent "cmd:sed -i.old 's/= 0.5/= 0.9/' train.py"
        """
        if subprocess.run(["sh", "-c", "python -c 'import numpy'"], cwd=home, env=env, **user).returncode:
            pytest.skip("another user can't use this Python")
        done = subprocess.run(["sh", "-ec", steps], cwd=home, env=env, capture_output=True, text=True, **user)
        assert done.returncode == 0, done.stderr
        assert str(packages) in done.stdout
        assert "sandbox: on" in done.stderr
        assert [row[3] for row in rows(home / "le lab")] == ["keep", "keep"]
        assert "val_bpb fell" in (home / "le lab/report.html").read_text()


def findings(lab, *flags, status):
    lines = nightlab("doctor", *flags, cwd=lab, status=status).stdout.splitlines()
    return {line.split()[1]: line for line in lines if line[0] != " "}


@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_doctor_finds_a_sound_lab_sound(lab, tmp_path):
    found = findings(lab, "--cache", tmp_path / "my cäche", status=0)
    assert "plain_attention" in found["attention"]
    assert "torch.compile works" in found["compiler"]
    assert "training tokens" in found["data"]


def test_doctor_names_each_fault_and_its_fix(lab, tmp_path, monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    (tmp_path / "tiny.txt").write_text("too little")
    shutil.rmtree(lab / ".git")
    found = findings(lab, "--agent", "cmd:no-such-agent", "--data", tmp_path / "tiny.txt", status=1)
    assert {name for name, line in found.items() if line.startswith("FIX")} == {"lab", "compiler", "data", "agent"}
    assert "C++ compiler" in found["compiler"]
