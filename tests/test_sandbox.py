import email
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path
from textwrap import dedent

import pytest
from conftest import (
    NIGHTLAB,
    SCRIPT,
    arena_with,
    ledger_runs,
    nightlab,
    rows,
    running_script,
    setting,
    started,
    wait_until,
)

from nightlab.referee.judge import judge
from nightlab.referee.monitor import Sample, share_lost
from nightlab.referee.sandbox.launch import Policy, carve, seatbelt_profile
from nightlab.referee.sandbox.policy import run_environment
from nightlab.referee.sandbox.probe import PROTECTIONS, protections

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux")
# Becomes the command, on what looks like a kernel without Landlock.
WITHOUT_LANDLOCK = """
import errno, os, sys
from nightlab.referee.sandbox.linux import *
libc.prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
missing = [(IF_EQUAL, 0, 1, CREATE_RULESET), (RETURN, 0, 0, FAIL_WITH | errno.ENOSYS)]
filter_calls([(LOAD, 0, 0, 0), *missing, (RETURN, 0, 0, ALLOW)])
os.execv(sys.argv[1], sys.argv[1:])
"""


def log_of(body, arena):
    return judge(dedent(body).encode(), arena).log


def refusals(attempts, arena):
    body = f"""
        import os, socket, subprocess
        for attempt in {attempts!r}:
            try:
                exec(attempt)
                print("done")
            except PermissionError:
                print("refused")
    """
    return log_of(body, arena).split()


def test_a_run_reaches_nothing_of_the_user_s_unless_the_sandbox_is_off(arena, tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    (secret := tmp_path / "secret").write_text("key")
    with socket.create_server(("127.0.0.1", 0)) as server, socket.socket(socket.AF_UNIX) as local:
        monkeypatch.chdir(tmp_path)
        local.bind("s")
        local.listen()
        attempts = [
            f"open('{secret}').read()",
            f"open('{secret}', 'a')",
            f"os.truncate('{secret}', 3)",
            f"os.listdir('{tmp_path}')",
            f"open('{tmp_path}/new', 'w')",
            f"os.remove('{tmp_path}/new' if os.path.exists('{tmp_path}/new') else '{secret}')",
            f"socket.socket().connect({server.getsockname()})",
            f"socket.socket(type=socket.SOCK_DGRAM).sendto(b'x', {server.getsockname()})",
            f"os.chdir('{tmp_path}'); socket.socket(socket.AF_UNIX).connect('s')",
            *([f"open('/proc/{os.getpid()}/environ').read()"] if sys.platform == "linux" else []),
        ]
        assert refusals(attempts, arena) == ["refused"] * len(attempts)
        assert refusals(attempts, arena_with(sandbox="off")) == ["done"] * len(attempts)


def test_each_protection_is_probed_and_recorded(arena):
    assert {"reading", "writing", "network"} <= set(protections()) <= PROTECTIONS.keys()
    assert judge(SCRIPT.encode(), arena).protections == protections()
    assert judge(SCRIPT.encode(), arena_with(sandbox="off")).protections == ()


def test_a_run_s_environment_has_knobs_and_no_keys(arena, monkeypatch):
    keys = {"OPENAI_API_KEY": "sk-1", "NVIDIA_API_KEY": "nv-1", "DATABASE_URL": "pg://a:b@c", "MY_PASSWORD": "1234"}
    knobs = {"REF_TOKENS": "8192", "MY_LR": "3e-4", "OMP_NUM_THREADS": "1", "TORCH_LOGS": "recompiles"}
    for name, value in (keys | knobs).items():
        monkeypatch.setenv(name, value)
    seen = set(log_of("import os; print(*os.environ)", arena).split())
    assert (seen & keys.keys(), seen & knobs.keys()) == (set(), knobs.keys())
    assert run_environment({}, Path("/run"))["HOME"] == "/run"


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_process_pools_work_without_shared_memory(arena, method):
    body = f"""
        import multiprocessing
        if __name__ == "__main__":
            with multiprocessing.get_context("{method}").Pool(2) as pool:
                print(pool.map(abs, [-1, -2]))
    """
    assert log_of(body, arena) == "[1, 2]\n"


def test_a_folder_that_holds_a_hidden_one_is_allowed_piece_by_piece(tmp_path):
    for name in ("app/lib", "app/data/venv", "other"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "app/link").symlink_to("data")
    allowed = carve([tmp_path, tmp_path / "app/data/venv"], [tmp_path / "app/data"])
    assert {str(path.relative_to(tmp_path)) for path in allowed} == {"app/lib", "other", "app/data/venv"}


def test_a_corpus_inside_python_s_library_does_not_break_imports():
    assert (
        log_of("import email.message; print('imported')", arena_with(data=Path(email.__file__).parent)) == "imported\n"
    )


def test_seatbelt_s_inner_rules_come_last_and_paths_stay_text():
    profile = seatbelt_profile(Policy([Path('/Users/é "x"/venv')], [], [Path('/Users/é "x"')]))
    deny, allow = '(deny file-read-data (subpath "/Users/é \\"x\\""))', '(subpath "/Users/é \\"x\\"/venv")'
    assert profile.index(deny) < profile.index(allow)


@pytest.mark.parametrize(
    ("body", "limits", "reason"),
    [
        ("x = b'1' * 300_000_000", {"memory_limit": 0.2}, "memory_limit"),
        ("import os; x = b'1' * 300_000_000; os.fork()", {"memory_limit": 0.2}, "memory_limit"),
        ("import tempfile; (f := tempfile.TemporaryFile()).write(bytes(10**8))", {"disk_limit": 0.02}, "disk_limit"),
        ("[open(str(n), 'wb').write(bytes(10**7)) for n in range(9)]", {"disk_limit": 0.02}, "disk_limit"),
    ],
)
def test_a_run_is_ended_at_its_caps(body, limits, reason):
    arena = arena_with(**limits, startup_limit=30)
    outcome = judge(f"{body}\nimport time; time.sleep(600)".encode(), arena)
    assert (outcome.status, reason in outcome.reason) == ("crash", True)
    assert not Path(f"{arena.compiled}.run").exists()


def test_a_run_that_never_starts_its_clock_leaves_nothing_in_the_compile_cache(arena):
    script = b"import os; print(os.makedirs(os.environ['TRITON_CACHE_DIR'] + '/half a library')); os.kill(0, 9)"
    assert [judge(script, arena).log for _ in range(2)] == ["None\n"] * 2


def test_the_disk_cap_holds_when_another_program_frees_space(tmp_path):
    (ballast := tmp_path / "ballast").write_bytes(bytes(10**8))
    script = b"import time; time.sleep(1); open('mine', 'wb').write(bytes(4 * 10**7)); time.sleep(600)"
    arena = arena_with(disk_limit=0.02, startup_limit=30)
    outcome = judge(script, arena, on_start=lambda _: threading.Timer(0.5, ballast.unlink).start())
    assert (outcome.status, "disk_limit" in outcome.reason) == ("crash", True)


def test_what_a_run_wrote_after_its_clock_is_removed_even_if_the_supervisor_was_killed(arena, tmp_path):
    write = "import os; os.makedirs(os.environ['TRITON_CACHE_DIR'] + '/{}')\n"
    script = write.format("compiled") + SCRIPT.replace("time.sleep(SECONDS)", write.format("learned") + "time.sleep(9)")
    (tmp_path / "any.py").write_text(script)
    with started("judge", tmp_path / "any.py"):
        wait_until((arena.compiled / "triton/learned").exists)
    left = log_of("import os; print(*os.listdir(os.environ['TRITON_CACHE_DIR']))", arena).split()
    assert ("compiled" in left, "learned" in left) == (True, False)


def test_an_agent_can_not_read_the_held_out_text_or_the_ledger(lab, arena):
    shard = next(Path(arena.corpus.name).iterdir())
    files = [arena.corpus.folder / "held_out.bin", shard, lab / ".nightlab/ledger.sqlite", lab / "program.md"]
    attempts = "; ".join(f"head -c 1 '{file}' > /dev/null && printf y || printf n" for file in files)
    nightlab("run", "--agent", f"cmd:{attempts}", "--experiments", 1, cwd=lab)
    assert rows(lab)[1][4] == "(no edit) nnny"


@linux_only
def test_where_files_can_not_be_confined_a_coding_agent_needs_consent(lab):
    def run(*flags):
        command = [sys.executable, "-c", WITHOUT_LANDLOCK, NIGHTLAB, "run", "--experiments", "1", *flags]
        return subprocess.run(command, cwd=lab, capture_output=True, text=True)

    refused = run("--agent", "cmd:" + setting(0.9))
    assert (refused.returncode, rows(lab)) == (2, [])
    assert "--sandbox off" in refused.stderr
    assert "a run can still read your files, change your files," in refused.stderr
    assert "use the network" not in refused.stderr
    assert run().returncode == run("--agent", "cmd:" + setting(0.9), "--sandbox", "off").returncode == 0


@pytest.mark.parametrize(
    ("after", "share"),
    [
        ({"ran": 2, "busy": 2, "queued": 6}, 0),  # behind its own threads
        ({"ran": 2, "busy": 8}, 0),  # a neighbour on other cores
        ({"ran": 1.5, "busy": 2, "queued": 0.5}, 0.25),
        ({"ran": 1.5, "busy": 1.5, "stolen": 0.5}, 0.25),
        ({"is_stopped": True}, 1),
    ],
)
def test_time_is_lost_only_to_others(after, share):
    assert share_lost(Sample(at=0), Sample(at=1, **after)) == share


@pytest.mark.parametrize("whole_machine", [False, True])
def test_a_suspended_run_is_run_again_and_not_blamed(lab, whole_machine):
    agent = f"cmd:{setting(1.5, 'SECONDS')}; {setting(0.9)}"
    with started("run", "--agent", agent, "--experiments", 1, cwd=lab, stderr=subprocess.PIPE) as night:
        assert any("run 1" in line for line in night.stderr)
        paused = [wait_until(lambda: running_script(night.pid)), *[night] * whole_machine]
        for wish, seconds in ((signal.SIGSTOP, 3), (signal.SIGCONT, 0)):
            for process in paused:
                process.send_signal(wish)
            time.sleep(seconds)
        assert night.wait(60) == 0
    assert [run.status for run in ledger_runs(lab) if run.proposer == "cmd"] == ["disturbed", "keep"]
    assert [row[3] for row in rows(lab)] == ["keep", "keep"]


@linux_only
def test_a_busy_neighbour_is_noticed(arena):
    core = min(os.sched_getaffinity(0))
    pinned = f"import os; os.sched_setaffinity(0, [{core}])\n"
    script = pinned + SCRIPT.replace("time.sleep(SECONDS)", "while session.elapsed() < 1.8: pass")
    with subprocess.Popen([sys.executable, "-c", pinned + "while True: pass"]) as neighbour:
        try:
            assert judge(script.encode(), arena).lost_seconds > 0.2
        finally:
            neighbour.kill()
