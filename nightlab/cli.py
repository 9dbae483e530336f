"""The commands. Each imports what it needs when it runs, so that `board` and `--help` stay instant."""

import contextlib
import json
import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from nightlab.errors import LabError, reporting_errors
from nightlab.interrupts import heed_interrupts
from nightlab.lab import Lab
from nightlab.learner.commands import app as learner
from nightlab.text import last_lines, note, one_line, printable

if TYPE_CHECKING:
    from nightlab.settings import Settings

app = typer.Typer(
    help="Overnight research on a small GPT. A setting comes from its flag, else NIGHTLAB_<NAME>, else lab.yaml.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(learner, name="learner")

Budget = Annotated[float | None, Option(help="Seconds of training for each run.")]
Data = Annotated[str | None, Option(help="builtin, climbmix, tinystories, or a file or folder of your own.")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda or mps.")]
Seed = Annotated[int | None, Option(help="The first seed, in place of a random one.")]
Cache = Annotated[Path | None, Option(help="The folder for prepared data and compiled code.")]
Tag = Annotated[str | None, Option(help="The night's name. Its branch is autoresearch/<tag>.")]
Agent = Annotated[str | None, Option(help="search, claude, codex, chat or cmd:COMMAND.")]
Sandbox = Annotated[str | None, Option(help="on or off.")]
OtherNight = Annotated[str | None, Option(help="A night other than the latest.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
JUDGED = ("status", "val_bpb", "reason", "training_seconds", "total_seconds", "tokens", "val_bytes")


def _lab_and_settings(context: typer.Context, **fixed: object) -> tuple[Lab, "Settings"]:
    """A command's flags override the settings of the same name."""
    from nightlab.settings import load_settings

    lab = Lab.around(Path.cwd())
    return lab, load_settings(lab.root, **context.params, **fixed)


@app.command()
def init(
    folder: Annotated[Path, Argument(metavar="DIR")],
    template: Annotated[str, Option(help="gpt, or learner for the continual learner on raw bytes.")] = "gpt",
) -> None:
    """Make a lab: a git repository with the lab's files, committed."""
    from nightlab.night.init import init_lab

    init_lab(folder, template)
    print(printable(f"Made a lab in {folder}. In that folder, start a night with: nightlab run"))


Workers = Annotated[int | None, Option(help="Runs at a time, each on its own GPU or cores. Needs the extra `ray`.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="The HOST:PORT of a Ray cluster to run on.")]


@app.command()
def run(
    context: typer.Context,
    tag: Tag = None,
    origin: Annotated[str | None, Option("--from", metavar="REF", help="The commit to start from.")] = None,
    agent: Agent = None,
    model: Annotated[str | None, Option(help="The agent's model.")] = None,
    experiments: Annotated[int | None, Option(min=0, help="Stop at this many proposals under the tag.")] = None,
    hours: Annotated[float | None, Option(min=0, help="End by then, with an audit.")] = None,
    max_cost: Annotated[float | None, Option(help="The most dollars that the agent may spend under the tag.")] = None,
    workers: Workers = None,
    ray: Ray = None,
    budget: Budget = None,
    data: Data = None,
    device: Device = None,
    seed: Seed = None,
    cache: Cache = None,
    sandbox: Sandbox = None,
) -> None:
    """Run a night: measure the baseline, then propose, train, and keep or revert, until stopped."""
    from nightlab.night import commands

    commands.run(*_lab_and_settings(context), tag, origin, experiments, hours)


@app.command()
def audit(
    context: typer.Context,
    tag: OtherNight = None,
    seeds: Annotated[int, Option(min=2, max=100, help="Runs of each script.")] = 3,
    as_json: Json = False,
    workers: Workers = None,
    ray: Ray = None,
    cache: Cache = None,
    sandbox: Sandbox = None,
) -> None:
    """Retrain a night's baseline and best on fresh seeds, and score them on the test split."""
    from nightlab.night.commands import audit_night
    from nightlab.record.board import describe_audit

    result = audit_night(*_lab_and_settings(context), tag, seeds)
    print(json.dumps(vars(result)) if as_json else describe_audit(result))


@app.command()
def watch() -> None:
    """Follow the night that is running in this lab."""
    from nightlab.record.watch import watch as watch_lab

    with contextlib.suppress(KeyboardInterrupt):
        watch_lab(Lab.around(Path.cwd()))


@app.command()
def say(text: Annotated[list[str], Argument(metavar="TEXT")]) -> None:
    """Hand the agent a hint."""
    from nightlab.night.control import give_hint

    print(give_hint(Lab.around(Path.cwd()), " ".join(text)))


@app.command()
def stop() -> None:
    """End the night that is running in this lab. The same `run` command resumes it."""
    from nightlab.night.control import stop_night

    print(stop_night(Lab.around(Path.cwd())))


@app.command("try")
def try_(
    context: typer.Context,
    message: Annotated[str | None, Option("--message", "-m", help="What the edit does.")] = None,
    wait: Annotated[bool, Option("--wait", help="Follow the latest try again.")] = False,
    tag: Tag = None,
    budget: Budget = None,
    data: Data = None,
    device: Device = None,
    seed: Seed = None,
    cache: Cache = None,
    sandbox: Sandbox = None,
) -> None:
    """Run one experiment on the working copy of train.py, and keep or revert it."""
    from nightlab.night.detached import follow_try, run_try

    lab, settings = _lab_and_settings(context)
    description = one_line(message or "")
    if wait == bool(description):
        raise LabError("Give either -m TEXT, to say what the edit does, or --wait.")
    raise typer.Exit(follow_try(lab) if wait else run_try(lab, settings, tag, description))


@app.command()
def judge(
    context: typer.Context,
    file: Annotated[Path, Argument(exists=True, dir_okay=False)],
    as_json: Json = False,
    budget: Budget = None,
    data: Data = None,
    device: Device = None,
    seed: Seed = None,
    cache: Cache = None,
    sandbox: Sandbox = None,
) -> None:
    """Referee any script once, and record nothing. Exits with 0 only if the run is ok."""
    from nightlab.referee.arena import open_arena
    from nightlab.referee.judge import judge as judge_script

    arena = open_arena(_lab_and_settings(context)[1])
    note(arena.describe_sandbox())
    outcome = judge_script(file.read_bytes(), arena)
    if outcome.status != "ok" and outcome.log.strip():
        note("The end of its log:\n" + last_lines(outcome.log, 40))
    result = {name: getattr(outcome, name) for name in JUDGED}
    if as_json:
        print(json.dumps(result))
    else:
        for name, value in result.items():
            shown = f"{value:.{6 if name == 'val_bpb' else 1}f}" if isinstance(value, float) else value
            if shown not in (None, ""):
                print(f"{name + ':':<18}{shown}")
    raise typer.Exit(outcome.status != "ok")


Results = Annotated[Path | None, Argument(exists=True, dir_okay=False, help="Any results.tsv, in place of this lab.")]
Noise = Annotated[float | None, Option(help="Mark the keeps within this many bpb. A night has measured its own.")]


@app.command()
def board(file: Results = None, tag: OtherNight = None, noise: Noise = None, as_json: Json = False) -> None:
    """Show the leaderboard of this lab, or of any results.tsv."""
    from nightlab.record.board import Board, source_of

    lab = Lab.around(Path.cwd())
    source = source_of(lab, file, tag)
    shown = Board.of_file(source, noise) if isinstance(source, Path) else Board.of_lab(lab, source, noise)
    print(shown.as_json() if as_json else shown.as_text())


@app.command()
def report(
    file: Results = None,
    page: Annotated[Path | None, Option("--output", "-o", metavar="PAGE", help="In place of report.html.")] = None,
    tag: OtherNight = None,
    noise: Noise = None,
) -> None:
    """Write one offline HTML page about a night or any results.tsv, and progress.png beside it."""
    from nightlab.night.morning import write_report

    for path in write_report(Lab.around(Path.cwd()), file, tag, page, noise):
        print(printable(f"Wrote {path}"))


@app.command()
def show(
    name: Annotated[str, Argument(metavar="ID", help="The run's number on the board, or the start of its commit.")],
    tag: OtherNight = None,
    whole_log: Annotated[bool, Option("--log", help="Print all of the log that was kept.")] = False,
) -> None:
    """Show one run: its verdict, diff, curve and log."""
    from nightlab.night.morning import show_run

    print(show_run(Lab.around(Path.cwd()), name, tag, whole_log))


@app.command()
def sample(
    context: typer.Context,
    prompt: Annotated[str, Argument()] = "",
    tokens: Annotated[int, Option(min=1, max=10**6, help="The most tokens to write.")] = 200,
    temperature: Annotated[float, Option(min=0, max=100, help="0 always takes the likeliest token.")] = 0.8,
    tag: OtherNight = None,
    manual: Annotated[bool, Option("--manual", help="Use the model of the last `python train.py`.")] = False,
    seed: Seed = None,
    cache: Cache = None,
    sandbox: Sandbox = None,
) -> None:
    """Stream text from the best kept model."""
    from nightlab.night.models import find_model
    from nightlab.referee.sampling import sample as sample_model

    if math.isnan(temperature):
        raise LabError("--temperature must be a number.")
    lab, settings = _lab_and_settings(context, data="builtin")  # it reads none, so the lab's may be gone
    unshown = prompt
    for piece in sample_model(*find_model(lab, tag, manual), settings, prompt, tokens, temperature):
        print(printable(unshown + piece), end="", flush=True)
        unshown = ""
    print(printable(unshown))


@app.command()
def doctor(
    context: typer.Context,
    agent: Agent = None,
    data: Data = None,
    device: Device = None,
    cache: Cache = None,
    sandbox: Sandbox = None,
) -> None:
    """Try the device, sandbox, attention kernel, compiler, data and agent, and say how to fix what fails."""
    from nightlab.doctor import Doctor

    raise typer.Exit(not Doctor(Lab.around(Path.cwd()), context.params).examine())


def main() -> None:
    with reporting_errors():
        heed_interrupts()
        app()


def prepare_main(lab: Path) -> None:
    """`python prepare.py`, in the folder `lab`."""

    def prepare(
        context: typer.Context,
        data: Data = None,
        num_shards: Annotated[int | None, Option(help="ClimbMix shards to train on, 1 to 6542.")] = None,
        download_workers: Annotated[int | None, Option(help="Downloads at a time.")] = None,
        device: Device = None,
        cache: Cache = None,
    ) -> None:
        """Prepare the data and the tokenizer."""
        from nightlab.corpus.store import unigram_counts
        from nightlab.referee.arena import open_arena
        from nightlab.settings import load_settings

        settings = load_settings(lab, **context.params)
        corpus = open_arena(settings).corpus
        for name in ("data", "num_shards", "cache"):
            if context.params[name] is not None:
                note(f"To train with this, put `{name}: {getattr(settings, name)}` in lab.yaml.")
        print(printable(f"Ready: {unigram_counts(corpus.public).sum():,} training tokens in {corpus.folder}"))

    script = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
    script.command()(prepare)
    with reporting_errors():
        script()
