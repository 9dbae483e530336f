"""Every command and `prepare` function, on a usual input and one ten times as large: python -m bench.commands [PART...]

Nothing may take more than twelve times the time or memory. The text is generated, so nothing has been tuned to it.
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from urllib.request import Request, urlopen

from bench.common import ROOT
from bench.labs import INSTANT, NIGHTLAB, make_lab, runs_of, start_night
from bench.morning import made_up_night
from nightlab.learner.mixture.build import build_mixture
from nightlab.night.init import init_lab
from nightlab.record.ledger import Ledger

Timing = tuple[str, float, float]  # what, seconds, peak MB
MOST_GROWTH = 12
KNOB = "```search\nstrength: {low: 0.1, high: 1.0}\n```\n"

CONTRACT = """
import json, resource, sys, time, torch, prepare
scale, timings = int(sys.argv[1]), []
def timed(name, action):
    began = time.perf_counter()
    result = action()
    timings.append((name, time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024))
    return result
tokenizer = timed("Tokenizer.from_directory", prepare.Tokenizer.from_directory)
text = open(sys.argv[2]).read()[:100_000] * 10 * scale
tokens = timed("encode, 1 MB", lambda: tokenizer.encode(text))
timed("encode, 1 MB as a list of lines", lambda: tokenizer.encode(text.splitlines()))
timed("decode, 1 MB", lambda: tokenizer.decode(tokens))
logits = timed("unigram_counts", prepare.unigram_counts).add(1).log()
prepare.start_clock()
loader = prepare.make_dataloader(tokenizer, 8, 512, "train")
timed("make_dataloader, 1,000 batches", lambda: sum(1 for _ in zip(range(1000 * scale), loader)))
timed("evaluate_bpb, unigram model", lambda: prepare.evaluate_bpb(lambda x: logits.expand(*x.shape, -1), tokenizer, 8))
open("timings.json", "w").write(json.dumps(timings))
"""


# A process starts with the peak memory of the one that forks it, so a small one does that.
LAUNCHER = """
import os, sys, time
began = time.perf_counter()
_, status, usage = os.wait4(os.posix_spawn(sys.argv[1], sys.argv[1:], os.environ), 0)
print("\\n", time.perf_counter() - began, usage.ru_maxrss / 1024)
sys.exit(status != 0)
"""


def timed(name: str, folder: Path, *arguments: object, program: str = NIGHTLAB) -> Timing:
    """The memory is that of the largest process among the command and those it waited for."""
    command = [sys.executable, "-S", "-c", LAUNCHER, program, *map(str, arguments)]
    done = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    if done.returncode:
        raise SystemExit(f"{name} failed: {done.stderr[-2000:]}")
    seconds, memory = map(float, done.stdout.split()[-2:])
    return name, seconds, memory


def data(folder: Path, scale: int) -> Iterator[Timing]:
    """With 5 MB of text."""
    yield timed("--help", folder, "--help")
    yield timed("init", folder, "init", lab := folder / "lab")
    build_mixture(text := folder / "text", megabytes=2.5 * scale, subjects=["code", "arithmetic"])
    os.environ["NIGHTLAB_DATA"] = str(text)
    yield timed("prepare.py, 5 MB", lab, "prepare.py", program=sys.executable)
    yield timed("prepare.py, prepared", lab, "prepare.py", program=sys.executable)
    (lab / "contract.py").write_text(CONTRACT)
    timed("the contract", lab, "contract.py", scale, min(text.glob("code/*")), program=sys.executable)
    yield from map(tuple, json.loads((lab / "timings.json").read_text()))
    yield timed("judge, instant script", lab, "judge", ROOT / "bench/instant.py")
    yield timed("doctor", lab, "doctor")


def night(folder: Path, scale: int) -> Iterator[Timing]:
    """A script that ends at once, and a small corpus, so that nightlab's own time is what shows."""
    build_mixture(text := folder / "text", megabytes=0.3, subjects=["code"])
    os.environ["NIGHTLAB_DATA"] = str(text)
    lab = make_lab(folder / "lab", INSTANT, KNOB)
    timed("preparing", lab.root, "prepare.py", program=sys.executable)
    yield timed("run, 5 experiments", lab.root, "run", "--tag=bench", "--experiments", 5 * scale)
    yield timed("audit, 2 seeds", lab.root, "audit", "--seeds", 2 * scale)
    count = len(runs_of(lab))
    with start_night(lab, "--agent", "cmd:echo LABEL = $$ >> train.py; echo label") as running:
        while len(runs_of(lab)) == count and running.poll() is None:
            time.sleep(0.1)
        yield from [timed(each[0], lab.root, *each) for each in (["watch"], ["say", "Try less."], ["stop"])]
    lab.script.write_text(INSTANT.replace("LABEL = 0", "LABEL = 1"))
    yield timed("try, with its baseline", lab.root, "try", "--tag=other", "-m", "label")


def morning(folder: Path, scale: int) -> Iterator[Timing]:
    lab = make_lab(folder / "lab", (ROOT / "train.py").read_text())
    lab.make_state()
    with Ledger(lab.ledger) as ledger:
        list(made_up_night(lab, ledger, 100 * scale))
    yield timed("board, 100 runs", lab.root, "board")
    yield timed("report, 100 runs", lab.root, "report")
    yield timed("show, 100 runs", lab.root, "show", 50)


def sample(folder: Path, scale: int) -> Iterator[Timing]:
    build_mixture(text := folder / "text", megabytes=1, subjects=["code"])
    os.environ.update(NIGHTLAB_DATA=str(text), NIGHTLAB_BUDGET="2", TORCHDYNAMO_DISABLE="1")
    init_lab(folder / "lab")
    timed("training", folder / "lab", "train.py", program=sys.executable)
    yield timed("sample, 100 tokens", folder / "lab", "sample", "--manual", "--tokens", 100 * scale, "--seed=0")


def learner(folder: Path, scale: int) -> Iterator[Timing]:
    yield timed("learner corpus, 4 x 0.05 MB", folder, "learner", "corpus", "text", "--megabytes", 0.05 * scale)
    yield timed("learner read, 50 KB", folder, "learner", "read", "text/prose", "--save")
    yield timed("learner info", folder, "learner", "info")
    yield timed("learner write, 400 bytes", folder, "learner", "write", "The", "--bytes", 400 * scale)
    code = b"".join(path.read_bytes() for path in sorted(folder.glob("text/code/*")))[:50_000]
    for name, count, size in (("large", 2, 25_000_000 * scale), ("many", 2000 * scale, 300)):
        (folder / name).mkdir()
        for index in range(count):
            with (folder / name / f"{index}.txt").open("wb") as file:
                for at in range(0, size, 50_000):
                    file.write(code.replace(b"\n", b" %d %d\n" % (index, at))[: min(size - at, 50_000)])
    yield timed("learner read --minutes 0, 50 MB", folder, "learner", "read", "large", "--minutes=0")
    yield timed("learner read --minutes 0, 2,000 files", folder, "learner", "read", "many", "--minutes=0")
    with subprocess.Popen([NIGHTLAB, "learner", "serve", "--port=0"], cwd=folder, stdout=subprocess.PIPE) as server:
        assert server.stdout
        address, key = server.stdout.readline().decode().split()[-1].split("#")
        order = json.dumps({"length": 400 * scale}).encode()
        began = time.perf_counter()
        urlopen(Request(f"{address}write", order, {"Authorization": f"Bearer {key}"})).read()
        seconds = time.perf_counter() - began
        server.terminate()
        _, server.returncode, usage = os.wait4(server.pid, 0)
    yield "learner serve, a request for 400 bytes", seconds, usage.ru_maxrss / 1024


def measure(part: Callable[[Path, int], Iterator[Timing]], scale: int) -> list[Timing]:
    before = dict(os.environ)
    with tempfile.TemporaryDirectory() as folder:
        os.environ["NIGHTLAB_CACHE"] = f"{folder}/cache"
        try:
            return list(part(Path(folder), scale))
        finally:
            os.environ.clear()
            os.environ.update(before)


def main(names: list[str]) -> bool:
    parts, is_met = {each.__name__: each for each in (data, night, morning, sample, learner)}, True
    print("| Usual input | Seconds | Ten times | MB | Ten times |\n|---|---|---|---|---|")
    for name in names or parts:
        for (what, seconds, memory), (_, later, more) in zip(*(measure(parts[name], n) for n in (1, 10)), strict=True):
            fits = later <= MOST_GROWTH * max(seconds, 0.01) and more <= MOST_GROWTH * memory
            print(
                f"| {what} | {seconds:.2f} | {later:.2f} | {memory:.0f} | {more:.0f} |{'' if fits else ' MISSED'}",
                flush=True,
            )
            is_met &= fits
    return is_met


if __name__ == "__main__":
    sys.exit(not main(sys.argv[1:]))
