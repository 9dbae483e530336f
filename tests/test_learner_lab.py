import json
import re

import pytest
from conftest import git, nightlab, rows
from learners import learner_command

from nightlab.agents.knobs import read_knobs
from nightlab.learner.recipe import PRESETS, Recipe


@pytest.fixture
def learner_lab(tmp_path, monkeypatch):
    monkeypatch.delenv("NIGHTLAB_VOCABULARY")
    nightlab("init", tmp_path / "lab", "--template", "learner")
    return tmp_path / "lab"


def test_the_referee_scores_it_and_its_kept_weights_write_text(learner_lab):
    script = (
        (learner_lab / "train.py")
        .read_text()
        .replace("    top_k:", "    growth_every: int = 4096\n    warm_up: int = 5\n    top_k:")
    )
    (learner_lab / "train.py").write_text(script)
    git(learner_lab, "commit", "-am", "Grow sooner")
    nightlab("run", "--experiments=0", "--budget=8", "--seed=0", cwd=learner_lab)
    ((_, val_bpb, _, status, _),) = rows(learner_lab)
    assert status == "keep" and float(val_bpb) < 1.5
    assert "mfu_percent:" in (log := nightlab("show", "0", "--log", cwd=learner_lab).stdout)
    assert max(map(int, re.findall(r"(\d+) experts", log))) > 16
    text = nightlab("sample", "the cat ", "--tokens=30", "--temperature=0", cwd=learner_lab).stdout
    assert re.search("sees|likes|follows|small|slowly|dog|bird|red|old|then", text)


def test_its_knobs_are_the_presets_and_its_brief_names_real_ones(learner_lab):
    knobs, brief = read_knobs((learner_lab / "train.py").read_bytes(), "cpu"), (learner_lab / "program.md").read_text()
    assert all(value == getattr(PRESETS["small"], name) for name, value in knobs.items() if name in Recipe.model_fields)
    assert "\ndevice: cpu " in (learner_lab / "lab.yaml").read_text()
    assert set(re.findall(r"(?m)^(\w+): \{", brief.lower())) <= knobs.keys()
    assert set(re.findall(r"`(\w+)`", brief.partition("`Knobs` takes")[2].partition("\n\n")[0])) <= set(
        Recipe.model_fields
    )


def test_a_built_corpus_is_read_as_its_subjects(tmp_path):
    learner_command("corpus", tmp_path / "c", "--megabytes=0.01", "--subject=arithmetic", "--subject=chess")
    outcome = json.loads(
        learner_command(
            "read", tmp_path / "c", "--weights", tmp_path / "w", "--set=warm_up=5", "--seed=0", "--json"
        ).stdout
    )
    assert [each["subject"] for each in outcome["subjects"]] == ["arithmetic", "chess"] and outcome["gain"] > 0.5
