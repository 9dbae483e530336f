import os
import shutil

import pytest
import torch
from conftest import ROOT

from nightlab.device import find_device
from nightlab.errors import LabError
from nightlab.settings import Settings, load_settings


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("NIGHTLAB_")]:
        monkeypatch.delenv(name)


def test_lab_yaml_shows_every_default(tmp_path):
    shutil.copy(ROOT / "lab.yaml", tmp_path)
    defaults = Settings()
    assert load_settings(tmp_path) == defaults.model_copy(update={"cache": defaults.cache.resolve()})
    lines = (ROOT / "lab.yaml").read_text().splitlines()
    assert {line.partition(":")[0] for line in lines if line[:1].isalpha()} == set(Settings.model_fields)


def test_a_flag_beats_a_variable_which_beats_the_file(tmp_path, monkeypatch):
    (tmp_path / "lab.yaml").write_text("budget: 10\nseed: 010\ncontext: 32\ndata: texts")
    (tmp_path / "texts").mkdir()
    monkeypatch.setenv("NIGHTLAB_BUDGET", "20")
    monkeypatch.setenv("NIGHTLAB_CONTEXT", "64")
    settings = load_settings(tmp_path, budget=30, context=None)
    assert (settings.budget, settings.context, settings.seed) == (30, 64, 10)
    assert settings.data == str(tmp_path / "texts")


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "lab.yaml").write_bytes("Budget: 7\r\n\r\ndevice: CPU\r\ndata: données\r\n".encode(encoding))
    (tmp_path / "données").mkdir()
    settings = load_settings(tmp_path)
    assert (settings.budget, settings.device, settings.data) == (7, "cpu", str(tmp_path / "données"))


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("budgte: 3", r"lab.yaml, line 1: there is no setting 'budgte'. Did you mean 'budget'"),
        ("budget: soon", r"budget in .*lab.yaml is 'soon'"),
        ("device: cdua", r"device in .*lab.yaml is 'cdua'.* Did you mean 'cuda'"),
        ("agent: cluade", r"agent in .*lab.yaml: there is no agent 'cluade'.* Did you mean 'claude'"),
        ("data: tinystory", r"data in .*lab.yaml is 'tinystory'.* Did you mean 'tinystories'"),
        ("sandbox: of", r"sandbox in .*lab.yaml is 'of'.* Did you mean 'off'"),
        ("budget: -1", "greater than 0"),
        ("budget: nan", "finite"),
        ("budget: 1\nbudget: 2", "set twice"),
        ("budget: [1]", "single value"),
        ("budget: [", "not valid YAML"),
        ("- 1", "name: value"),
        ("version: 2", "version in"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, message):
    (tmp_path / "lab.yaml").write_text(text)
    with pytest.raises(LabError, match=message):
        load_settings(tmp_path)


@pytest.mark.skipif(torch.cuda.is_available(), reason="needs a machine where CUDA does not work")
def test_a_gpu_that_is_present_but_unusable_is_an_error(monkeypatch):
    monkeypatch.setattr("nightlab.device._present_kind", lambda: "cuda")
    with pytest.raises(LabError, match="Install a CUDA build of torch"):
        find_device("auto")
