import contextlib
import os
import random
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pyarrow
import pyarrow.parquet
import pytest
from hypothesis import settings as hypothesis_settings

from nightlab.lab import Lab
from nightlab.night.control import stop_night
from nightlab.night.init import init_lab
from nightlab.record.ledger import Ledger
from nightlab.referee.arena import open_arena
from nightlab.settings import load_settings

hypothesis_settings.register_profile("seeded", derandomize=True, max_examples=40, deadline=None, database=None)
hypothesis_settings.load_profile("seeded")

ROOT = Path(__file__).parent.parent
SHARED = ROOT.parent / "shared"
NIGHTLAB = str(Path(sys.executable).with_name("nightlab"))
SCRIPT = (ROOT / "bench/instant.py").read_text()
CORES = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
HEADER = "commit\tval_bpb\tmemory_gb\tstatus\tdescription"
WORDS = "the a cat dog bird sees likes follows small red old and then slowly 猫 看见 🙂 naïve".split()  # noqa: SIM905


def pytest_configure(config):
    """Under xdist each worker takes a core, so that no run sees another's as a disturbance."""
    signal.signal(signal.SIGINT, signal.default_int_handler)  # shells start background jobs with it ignored
    if hasattr(config, "workerinput") and sys.platform == "linux":
        os.sched_setaffinity(0, {CORES[int(config.workerinput["workerid"].removeprefix("gw")) % len(CORES)]})


def documents(count, seed=0):
    """Text with something to learn: each word has two likely successors."""
    rng = random.Random(seed)

    def document():
        at, words = rng.randrange(len(WORDS)), []
        for _ in range(rng.randint(40, 120)):
            at = (3 * at + rng.choice([1, 1, 1, 2, 2, rng.randrange(len(WORDS))])) % (len(WORDS) - 1)
            words.append(WORDS[at])
        return " ".join(words) + "."

    return [document() for _ in range(count)]


def write_shards(folder, *shards):
    folder.mkdir(parents=True, exist_ok=True)
    for index, texts in enumerate(shards):
        table = pyarrow.table({"text": pyarrow.array(texts, pyarrow.string())})
        pyarrow.parquet.write_table(table, folder / f"shard_{index:05}.parquet")
    return folder


@pytest.fixture(scope="session", autouse=True)
def small_world(tmp_path_factory):
    """A small corpus, and no settings, git identity or device lock shared with the user."""
    base = tmp_path_factory.mktemp("world")
    (base / "tmp").mkdir()
    with pytest.MonkeyPatch.context() as patch:
        for name in [name for name in os.environ if name.startswith(("NIGHTLAB_", "GIT_"))]:
            patch.delenv(name)
        world = {
            "NIGHTLAB_DATA": write_shards(base / "data", documents(3000), documents(100, seed=1)),
            "NIGHTLAB_CACHE": base / "cache",
            "NIGHTLAB_DEVICE": "cpu",
            "NIGHTLAB_CONTEXT": 64,
            "NIGHTLAB_VOCABULARY": 320,
            "NIGHTLAB_BUDGET": 2,
            "GIT_CONFIG_GLOBAL": os.devnull,
            "GIT_CONFIG_SYSTEM": os.devnull,
            "TMPDIR": base / "tmp",
        }
        for name, value in world.items():
            patch.setenv(name, str(value))
        patch.setattr("tempfile.tempdir", None)
        yield


@pytest.fixture(scope="session")
def arena(small_world):
    return arena_with()


def arena_with(**flags):
    return open_arena(load_settings(Path(os.environ["TMPDIR"]), **flags))


def nightlab(*arguments, cwd=None, status=0):
    done = subprocess.run([NIGHTLAB, *map(str, arguments)], cwd=cwd, capture_output=True, text=True, timeout=300)
    assert done.returncode == status, done.stdout + done.stderr
    assert status == 1 or "nightlab/cli.py" not in done.stderr, done.stderr
    return done


def git(lab, *arguments):
    identity = ["-c", "user.name=U", "-c", "user.email=u@example.org"]
    return subprocess.run(["git", *identity, *arguments], cwd=lab, check=True, capture_output=True, text=True).stdout


def rows(lab):
    header, *lines = (lab / "results.tsv").read_text().splitlines()
    assert header == HEADER
    return [line.split("\t") for line in lines]


def ledger_runs(lab):
    with Ledger(lab / ".nightlab/ledger.sqlite") as ledger:
        return ledger.runs(ledger.night(None).tag)


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not (found := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    return found


def setting(value, name="STRENGTH"):
    """A shell command that edits the instant script, and describes the edit."""
    return f"sed 's/^{name} = .*/{name} = {value}/' train.py > new && mv new train.py; echo {name.lower()} {value}"


def agent_doing(folder, *commands, repair="echo no idea"):
    """An agent that runs the next of these shell commands each time, and saves its prompts as 0, 1, ..."""
    folder = folder / "agent"
    (folder / "prompts").mkdir(parents=True)
    for index, command in enumerate(commands):
        (folder / f"{index}.sh").write_text(command)
    (folder / "repair.sh").write_text(repair)
    (folder / "agent.sh").write_text(f"""
        here='{folder}'; cat > "$TMPDIR/prompt"
        if grep -q 'Your edit gave no score' "$TMPDIR/prompt"; then
            cat "$TMPDIR/prompt" >> "$here/repairs"; . "$here/repair.sh"
        else
            n=$(($(ls "$here/prompts" | wc -l))); cp "$TMPDIR/prompt" "$here/prompts/$n"; . "$here/$n.sh"
        fi""")
    return f"cmd:sh '{folder}/agent.sh'"


def running_script(pid):
    """The train.py under this process, once it has started its clock."""
    for process in psutil.Process(pid).children(recursive=True):
        with contextlib.suppress(psutil.Error):
            if process.cmdline()[1:] == ["-u", "train.py"] and "train.bin" in str(process.memory_maps()):
                return process
    return None


@contextlib.contextmanager
def started(*arguments, cwd=None, **options):
    with subprocess.Popen([NIGHTLAB, *map(str, arguments)], cwd=cwd, text=True, **options) as process:
        try:
            yield process
        finally:
            process.kill()


@pytest.fixture
def lab(tmp_path):
    folder = tmp_path / "my läb"
    init_lab(folder)
    (folder / "train.py").write_text(SCRIPT)
    (folder / "program.md").write_text("Be bold.\n```search\nstrength: {low: 0.1, high: 1.0}\n```\n")
    git(folder, "commit", "-am", "A quick script")
    yield folder
    stop_night(Lab(folder))  # a run that a failed test left would keep the device from all later ones


@pytest.fixture(scope="session")
def train(small_world):
    """train.py as a module. Importing it opens a manual run, which must not keep the device from other tests."""
    before = dict(os.environ)
    os.environ["NIGHTLAB_SEED"] = "0"
    import prepare
    import train

    prepare._session._turn.release()
    os.environ.clear()
    os.environ.update(before)
    return train


def attention_in_fp32(q, k, v, window):
    """One position at a time, straight from the definition."""
    import torch

    outputs = []
    for at in range(q.shape[1]):
        seen = slice(max(0, at - window), at + 1)
        scores = torch.einsum("bhc,bthc->bht", q[:, at].float(), k[:, seen].float()) / q.shape[-1] ** 0.5
        outputs.append(torch.einsum("bht,bthc->bhc", scores.softmax(-1), v[:, seen].float()))
    return torch.stack(outputs, 1)


def check_attention(attend, window, shape, dtype, device, tolerance):
    import torch

    torch.manual_seed(0)
    *qkv, upstream = (torch.randn(shape, dtype=dtype, device=device, requires_grad=True) for _ in range(4))
    results = []
    for function in (attend, attention_in_fp32):
        output = function(*qkv, window).float()
        results.append([output, *torch.autograd.grad(output, qkv, upstream.float())])
    torch.testing.assert_close(*results, atol=tolerance, rtol=tolerance)
