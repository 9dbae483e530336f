import json
import subprocess
import sys

import pytest
import torch
from conftest import ROOT, WORDS, git, nightlab, rows, setting
from safetensors.numpy import load_file

from bench.honest import honest_script
from nightlab.agents.knobs import write_knobs
from nightlab.referee.sampler import row_length

MODEL = honest_script("plain", 16).decode()


@pytest.fixture(autouse=True)
def time_to_finish(monkeypatch):
    monkeypatch.setenv("NIGHTLAB_BUDGET", "60")


def night_with(lab, script, *flags):
    (lab / "train.py").write_text(script)
    git(lab, "commit", "-m", "A real model", "train.py")
    nightlab("run", *(flags or ("--agent", "cmd:true", "--experiments", 0)), cwd=lab)


def by_hand(lab, script):
    (lab / "train.py").write_text(script)
    return subprocess.run([sys.executable, "train.py"], cwd=lab, capture_output=True, text=True)


def is_learned(text):
    words = text.replace(".", " ").split()[:-1]  # the last may be cut
    return len(words) > 3 and sum(word in WORDS for word in words) > 0.7 * len(words)


def test_only_the_best_run_s_model_is_kept_and_it_writes_what_it_learned(lab):
    agent = f"cmd:if grep -q 'STEPS = 1$' train.py; then {setting(150, 'STEPS')}; else {setting(2, 'STEPS')}; fi"
    night_with(lab, MODEL.replace("STEPS = 60", "STEPS = 1"), "--agent", agent, "--experiments", 2)
    assert [row[3] for row in rows(lab)] == ["keep", "keep", "discard"]
    (folder,) = (lab / ".nightlab/models").iterdir()
    assert json.loads((folder / "model.json").read_text())["commit"].startswith(rows(lab)[1][0])
    assert (folder / "train.py").read_text() == git(lab, "show", f"{rows(lab)[1][0]}:train.py")
    assert load_file(folder / "model.safetensors")["head.weight"].shape[1] == 32

    (lab / "train.py").write_text("the next idea")
    flags = ("the cat", "--tokens", 80, "--seed", 3, "--temperature", 0.5)
    first, second = (nightlab("sample", *flags, cwd=lab).stdout for _ in range(2))
    assert first == second
    assert first.startswith("the cat") and is_learned(first), first

    (folder / "model.json").write_text('{"version": 2}')
    assert "newer nightlab" in nightlab("sample", cwd=lab, status=2).stderr


def test_a_model_that_can_not_be_saved_keeps_its_score_and_the_earlier_model(lab):
    unsaveable = "s/STEPS = 1$/STEPS = 150; nn.Module.state_dict = None/"
    night_with(
        lab,
        MODEL.replace("STEPS = 60", "STEPS = 1"),
        "--agent",
        f"cmd:sed -i.old '{unsaveable}' train.py",
        "--experiments",
        1,
    )
    assert [row[3] for row in rows(lab)] == ["keep", "keep"]
    assert f"this is that of {rows(lab)[0][0]}" in nightlab("sample", "--tokens", 1, cwd=lab).stderr


def test_a_manual_run_of_train_py_is_saved_even_if_scoring_crashes(lab, monkeypatch):
    monkeypatch.setenv("TORCHDYNAMO_DISABLE", "1")
    small = {"depth": 1, "ngram_rows": 512, "step_tokens": 512, "negatives": 64, "shrink": 0.0, "max_epochs": 0.1}
    script = write_knobs((ROOT / "train.py").read_bytes(), "cpu", small).decode()
    done = by_hand(lab, script.replace("import prepare\n", "import prepare\nprepare.ModelPlayer.nats = None\n"))
    assert "TypeError" in done.stderr
    assert is_learned(nightlab("sample", "the", "--temperature", 0, "--tokens", 40, cwd=lab).stdout)
    assert git(lab, "status", "--porcelain") == " M train.py\n"


def test_a_model_with_fixed_shapes_and_tied_weights_is_rebuilt_in_the_sandbox(lab):
    tied = (
        honest_script("fixed shapes", 16)
        .decode()
        .replace("        self.mask =", "        self.head.weight = self.embed.weight\n        self.mask =")
    )
    assert by_hand(lab, tied).returncode == 0
    assert len(nightlab("sample", "the cat", "--manual", "--seed", 1, "--tokens", 20, cwd=lab).stdout) > 10
    script = lab / ".nightlab/models/manual/train.py"
    script.write_text(f"open({str(lab / 'lab.yaml')!r})\n" + script.read_text())
    assert "PermissionError" in nightlab("sample", cwd=lab, status=2).stderr


@pytest.mark.parametrize(
    ("predict", "lengths"),
    [
        (lambda row: torch.eye(9)[row].cumsum(0), [32, 32, 64, 100]),
        (lambda row: torch.eye(9)[row] + torch.zeros(100, 9), [100] * 4),  # it takes one shape
        (lambda row: torch.eye(9)[row] * len(row) / 100, [100] * 4),  # its answer depends on the length
    ],
)
def test_rows_are_short_only_for_a_model_that_predicts_the_same_from_them(predict, lengths):
    assert [row_length(predict, torch.arange(count) % 9, 100) for count in (1, 32, 33, 97)] == lengths


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("evaluate_bpb(scored,", "evaluate_bpb(lambda x: model(x),", "no torch.nn.Module"),
        ("    model.eval()\n", "    model.mask = torch.eye(LENGTH) > 0\n", "does not predict as the trained one did"),
    ],
)
def test_a_script_that_can_not_be_rebuilt_gets_a_message(lab, old, new, message):
    assert "no such model" in nightlab("sample", cwd=lab, status=2).stderr
    night_with(lab, MODEL.replace(old, new))
    assert message in nightlab("sample", "the", cwd=lab, status=2).stderr
