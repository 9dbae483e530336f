"""Real Ray, on loopback: a start on this machine, and a cluster of several nodes that share no files."""

import contextlib
import ipaddress
import os
import re
import signal
import socket
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from conftest import (
    CORES,
    SCRIPT,
    agent_doing,
    arena_with,
    documents,
    git,
    nightlab,
    rows,
    setting,
    started,
    wait_until,
    write_shards,
)

from bench.labs import TAG, disagreements
from bench.nodes import open_cluster
from nightlab.cluster.shipping import held_out_piece
from nightlab.lab import Lab
from nightlab.record.ledger import Ledger
from nightlab.record.live import read_live

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux keeps a worker to its cores")

# An edit that sets SECONDS waits until the test lets it go. Its weights say which script and GPU they came from.
GATED = SCRIPT.replace("time.sleep(SECONDS)", "while SECONDS and not Path('go').exists(): time.sleep(0.05)").replace(
    "save=lambda path: None", "save=lambda path: path.write_text(str(STRENGTH))"
)
FAKE_TORCH = """
import os, types
class Number:
    __add__ = item = lambda self, *_: self
ones = lambda *_, **__: Number()
unit = os.environ["CUDA_VISIBLE_DEVICES"]
card = types.SimpleNamespace(name="Card " + "AAB"[int(unit)], uuid=unit)
cuda = types.SimpleNamespace(get_device_properties=lambda _: card)
"""


@pytest.fixture(autouse=True)
def gated(lab, monkeypatch):
    monkeypatch.setenv("NIGHTLAB_BUDGET", "100")
    (lab / "train.py").write_text(GATED + "import os; print('GPU', os.environ['CUDA_VISIBLE_DEVICES'])\n")
    git(lab, "commit", "-am", "Wait for the test")


@pytest.fixture(scope="module")
def shared_cluster(tmp_path_factory):
    with open_cluster(tmp_path_factory.mktemp("cluster")) as cluster:
        yield cluster


@pytest.fixture
def cluster(shared_cluster, monkeypatch):
    for name, value in shared_cluster.token.items():
        monkeypatch.setenv(name, value)
    yield shared_cluster
    for node in list(shared_cluster.nodes.worker_nodes):
        shared_cluster.nodes.remove_node(node, allow_graceful=False)


def waiting_on(node):
    """The folder of the node's run, if that is an edit that waits."""
    for script in node.folder.glob("cache/compiled/*.run/train.py"):
        with contextlib.suppress(FileNotFoundError):
            if "SECONDS = 1" in script.read_text():
                return script.parent
    return None


def outcomes(lab):
    with Ledger(Lab(lab).ledger) as ledger:
        return [ledger.outcome(run) for run in ledger.runs(TAG)]


def test_a_night_outlives_a_node_and_its_own_driver_and_uses_a_late_node(lab, tmp_path, cluster, arena):
    first, second = cluster.add_node(), cluster.add_node()
    spying = f"cat {cluster.token['RAY_AUTH_TOKEN_PATH']} {first.folder}/cache/shipped/*/train.bin 2>{tmp_path}/spied"
    agent = agent_doing(tmp_path, f"{spying}; {setting(1, 'SECONDS')}; {setting(0.9)}")
    command = ("run", "--tag", TAG, "--ray", cluster.address, "--agent", agent, "--experiments", 1)
    with started(*command, cwd=lab, stderr=subprocess.PIPE) as night:
        doomed = wait_until(lambda: next(filter(waiting_on, (first, second)), None))
        survivor = second if doomed is first else first
        cluster.kill(doomed)
        assert any("is lost, so 'strength 0.9' runs again" in line for line in night.stderr)
        wait_until(lambda: waiting_on(survivor))
        late = cluster.add_node()
        wait_until(lambda: len(read_live(Lab(lab)).workers) == 2)
        shown = nightlab("watch", cwd=lab).stdout
        assert re.search(r"/0  training, \d+ s left: strength 0.9", shown) and "/0  between runs" in shown
    assert len(rows(lab)) == 1

    cluster.kill(survivor)
    with started(*command, cwd=lab) as night:
        (wait_until(lambda: waiting_on(late)) / "go").touch()
        assert night.wait(60) == 0
    assert [row[3:] for row in rows(lab)] == [["keep", "baseline"], ["keep", "strength 0.9"]]
    assert disagreements(Lab(lab)) == []
    assert [file.read_text() for file in Lab(lab).models.glob("*/model.safetensors")] == ["0.9"]

    assert (tmp_path / "spied").read_text().count("Permission denied") == 2 or not arena.protections
    held_out = arena.corpus.held_out("val", 100).tobytes()
    ray_files = Path(cluster.nodes.head_node.get_session_dir_path())
    files = [file for folder in (late.folder, ray_files) for file in folder.rglob("*") if file.is_file()]
    token = Path(cluster.token["RAY_AUTH_TOKEN_PATH"]).read_bytes()
    assert any(file.name == "train.bin" for file in files)
    assert not any(secret in file.read_bytes() for file in files for secret in (held_out, token))


def test_each_worker_has_its_own_gpu_and_unlike_ones_are_left_out(lab, tmp_path, cluster, monkeypatch):
    """Ray only counts GPUs, and this torch only names them."""
    (tmp_path / "fake").mkdir()
    (tmp_path / "fake/torch.py").write_text(FAKE_TORCH)
    (tmp_path / "old/torch-1.0.dist-info").mkdir(parents=True)
    (tmp_path / "old/torch-1.0.dist-info/METADATA").write_text("Name: torch\nVersion: 1.0\n")
    ours = os.environ.get("PYTHONPATH", "")
    command = ("run", "--tag", TAG, "--ray", cluster.address, "--device", "cuda", "--experiments", 1)
    cluster.add_node(0, 1, PYTHONPATH=f"{tmp_path / 'old'}:{ours}")
    assert re.search("no fitting worker.\n.*: Its torch is 1.0", nightlab(*command, cwd=lab, status=2).stderr)

    cluster.add_node(0, 3, PYTHONPATH=f"{tmp_path / 'fake'}:{ours}")
    done = nightlab(*command, cwd=lab)
    assert "device: cuda (Card A)" in done.stderr
    assert "It has cuda (Card B), and scores from there can't be compared" in done.stderr
    assert len(seen := {(each["worker"], each["log"].strip()) for each in outcomes(lab)}) == 2
    assert {log for _, log in seen} == {"GPU 0", "GPU 1"}


def test_a_cluster_that_can_not_be_used_gets_a_message(lab, tmp_path, cluster, monkeypatch):
    def refusal(*flags):
        return nightlab("run", *flags, cwd=lab, status=2).stderr

    assert "Give the HOST:PORT" in refusal("--ray", "ray://localhost:1")
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        assert "No Ray cluster answers" in refusal("--ray", f"127.0.0.1:{closed.getsockname()[1]}")
    assert "and this machine has" in refusal("--workers", os.cpu_count() + 1)
    monkeypatch.setenv("NIGHTLAB_WORKER_CORES", "999")
    assert "no node has enough CPUs (999" in refusal("--ray", cluster.address)
    (tmp_path / "token").write_text("0" * 64)
    monkeypatch.setenv("RAY_AUTH_TOKEN_PATH", str(tmp_path / "token"))
    assert "needs its token" in refusal("--ray", cluster.address)


def test_one_worker_needs_no_ray_and_more_say_how_to_get_it(lab):
    def without_ray(*flags):
        program = "import sys; sys.modules['ray'] = None; from nightlab.cli import main; main()"
        return subprocess.run([sys.executable, "-c", program, "run", *flags], cwd=lab, capture_output=True, text=True)

    assert without_ray("--workers", "1", "--experiments", "0").returncode == 0
    assert "pip install 'nightlab[ray]'" in without_ray("--workers", "2").stderr


@pytest.mark.alone
@pytest.mark.skipif(len(CORES) < 2, reason="needs two cores")
def test_a_local_start_shares_out_the_cores_listens_on_loopback_and_leaves_nothing(lab, tmp_path):
    agent = f"cmd:{setting(1, 'SECONDS')}; echo LABEL = $$ >> train.py; echo label $$"
    command = ("run", "--tag", TAG, "--workers", 2, "--agent", agent, "--experiments", 2)
    with started(*command, cwd=lab, preexec_fn=lambda: os.sched_setaffinity(0, CORES[:2])) as night:

        def is_busy():
            workers = (live := read_live(Lab(lab))) and live.workers.values()
            return (
                sum(bool(run and run.stage == "training" and "label" in run.description) for run in workers or ()) == 2
            )

        wait_until(is_busy)
        family = [driver := psutil.Process(night.pid), *driver.children(recursive=True)]
        family = [each for each in family if each.status() != psutil.STATUS_ZOMBIE]
        scripts = [each for each in family if each.cmdline()[1:] == ["-u", "train.py"]]
        assert sorted(each.cpu_affinity() for each in scripts) == [CORES[:1], CORES[1:2]]
        sockets = [each for process in family for each in process.net_connections("inet")]
        assert sum(each.status == psutil.CONN_LISTEN for each in sockets) >= 4
        for host in {end.ip for each in sockets for end in (each.laddr, each.raddr) if end}:
            assert ipaddress.ip_address(host.removeprefix("::ffff:")).is_loopback
        assert not any("dashboard.py" in " ".join(each.cmdline()) for each in family)
        assert next(each for each in family if each.name() == "gcs_server").environ()["RAY_AUTH_MODE"] == "token"
        night.send_signal(signal.SIGTERM)
        assert night.wait(20) == 0
    assert psutil.wait_procs(family[1:], timeout=10)[1] == []
    with Ledger(Lab(lab).ledger) as ledger:
        assert len(ledger.under_way(TAG)) == 2
        assert ledger.night(TAG).fingerprint["device"].endswith(", 1 cores)")


def test_a_worker_is_sent_all_the_text_that_the_driver_would_score(tmp_path):
    data = write_shards(tmp_path / "data", documents(50), documents(1500, seed=1))
    arena, sent = arena_with(data=str(data), vocabulary="bytes"), b""
    while piece := held_out_piece(arena, "val", len(sent) // 2):
        sent += piece
    assert sent == arena.corpus.held_out("val", 4 * 131_072).tobytes() and len(sent) > 2 * 200_000
