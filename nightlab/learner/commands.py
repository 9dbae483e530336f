"""`nightlab learner ...`. Each command imports what it needs when it runs, so that `--help` and `info` stay quick."""

import contextlib
import json
import math
import os
import shlex
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from typer import Argument, Option

from nightlab.lab import Lab
from nightlab.text import note, printable, say

if TYPE_CHECKING:
    from nightlab.settings import Settings

app = typer.Typer(help="A byte-level model that keeps learning.", no_args_is_help=True, rich_markup_mode=None)


def _finite(number: float | None) -> float | None:
    if number is not None and not math.isfinite(number):
        raise typer.BadParameter("It must be a number.")
    return number


Weights = Annotated[Path, Option(metavar="DIR", help="The folder that is the model.")]
Changes = Annotated[list[str] | None, Option("--set", metavar="NAME=VALUE", help="Change a setting of the preset.")]
Best = Annotated[bool, Option("--best", help="Use the best state of the last read, and not the latest.")]
Json = Annotated[bool, Option("--json", help="Print one JSON object.")]
Plot = Annotated[Path | None, Option("--output", "-o", metavar="PNG", help="Where the plot goes.")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda or mps.")]
Seed = Annotated[int | None, Option(help="In place of a random one.")]
Cache = Annotated[Path | None, Option(help="The folder for temporary files.")]
WEIGHTS = Path("weights")


def _settings(context: typer.Context) -> "Settings":
    from nightlab.settings import load_settings

    flags = {name: context.params.get(name) for name in ("device", "seed", "cache")}
    return load_settings(Lab.around(Path.cwd()).root, **flags, data="builtin")  # it reads no lab's data


@app.command()
def read(
    context: typer.Context,
    paths: Annotated[list[Path], Argument(metavar="PATH...", exists=True)],
    weights: Weights = WEIGHTS,
    save: Annotated[bool, Option("--save", help="Keep what it learns. Without this, nothing changes.")] = False,
    preset: Annotated[str | None, Option(help="For new weights: small (the default) or full.")] = None,
    passes: Annotated[int, Option(min=1, max=10**6, help="Times to read the text.")] = 1,
    minutes: Annotated[float | None, Option(min=0, callback=_finite, help="Stop reading after this long.")] = None,
    held_out: Annotated[list[Path] | None, Option(exists=True, help="Text to score on, and never learn.")] = None,
    sample_every: Annotated[float | None, Option(min=0, callback=_finite, help="Minutes between samples.")] = None,
    changes: Changes = None,
    as_json: Json = False,
    device: Device = None,
    seed: Seed = None,
    cache: Cache = None,
) -> None:
    """Learn from files, and report the gain and what was forgotten. Each subfolder is a subject."""
    from nightlab.learner.describing import describe_outcome
    from nightlab.learner.lesson import Lesson

    lesson = Lesson(paths, held_out or [], weights, save, preset, changes or [], passes, minutes, sample_every)
    outcome = lesson.give(_settings(context))
    say(outcome.model_dump_json() if as_json else describe_outcome(outcome, weights))


@app.command()
def write(
    context: typer.Context,
    prompt: Annotated[str, Argument()] = "",
    weights: Weights = WEIGHTS,
    length: Annotated[int, Option("--bytes", min=1, max=10**7, help="How much to write.")] = 400,
    temperature: Annotated[float, Option(min=0, max=100, callback=_finite, help="0 is greedy.")] = 0,
    raw: Annotated[bool, Option("--raw", help="Leave out the repetition guard.")] = False,
    best: Best = False,
    device: Device = None,
    seed: Seed = None,
    cache: Cache = None,
) -> None:
    """Continue a prompt."""
    from nightlab.learner import writing
    from nightlab.learner.opening import for_writing_text, seed_of

    with for_writing_text(weights, settings := _settings(context), best) as learner:
        print(printable(prompt), end="")
        for each in islice(
            writing.write(learner, os.fsencode(prompt), temperature, not raw, seed_of(settings)), length
        ):
            print(printable(each.text.replace("\r", "")), end="", flush=True)
        print()


@app.command()
def serve(
    context: typer.Context,
    weights: Weights = WEIGHTS,
    port: Annotated[int, Option(min=0, max=65_535, help="0 takes any that is free.")] = 8080,
    best: Best = False,
    device: Device = None,
    cache: Cache = None,
) -> None:
    """Serve a page, to this machine alone, that writes text and shows each byte's depth and experts."""
    from nightlab.learner.opening import for_writing_text
    from nightlab.learner.server import Server

    with for_writing_text(weights, _settings(context), best) as learner, Server(learner, port) as server:
        say(f"Open {server.link}")
        with contextlib.suppress(KeyboardInterrupt):
            server.serve_forever()


@app.command()
def corpus(
    folder: Annotated[Path, Argument(metavar="DIR")],
    megabytes: Annotated[float, Option(help="The size of each subject.")] = 2,
    subjects: Annotated[list[str] | None, Option("--subject", help="One to build, in place of all.")] = None,
    public: Annotated[bool, Option("--public", help="Also download from public data sets.")] = False,
    seed: Annotated[int, Option(help="Chooses the text.")] = 0,
) -> None:
    """Build a mixture of subjects to read: code, prose, arithmetic and chess, with no network."""
    from nightlab.learner.mixture.build import build_mixture

    build_mixture(folder, megabytes=megabytes, seed=seed, subjects=subjects or (), public=public)
    say(f"To learn it: nightlab learner read {shlex.quote(str(folder))} --save")


@app.command()
def info(
    context: typer.Context, weights: Weights = WEIGHTS, plot: Plot = None, as_json: Json = False, cache: Cache = None
) -> None:
    """Show a learner's size, experts and history, and plot them in learner.png."""
    from nightlab.learner.describing import describe_learner, facts_of
    from nightlab.learner.store import for_looking

    with for_looking(weights, _settings(context).cache) as store:
        facts = facts_of(store, weights)
    say(json.dumps(facts) if as_json else describe_learner(facts))
    if plot or not as_json:
        from nightlab.learner.pictures import draw_history, save_picture

        assert store.manifest
        note(f"Wrote {save_picture(draw_history(store.manifest), plot, 'learner.png')}")


@app.command()
def probe(
    context: typer.Context,
    paths: Annotated[list[Path] | None, Argument(metavar="PATH...", exists=True)] = None,
    full: Annotated[bool, Option("--full/--quick", help="Every arm, rate and seed: hours, not minutes.")] = False,
    new: Annotated[list[str] | None, Option(metavar="SUBJECT", help="One to leave out of the base.")] = None,
    preset: Annotated[str, Option(help="small or full.")] = "small",
    seeds: Annotated[int | None, Option(min=1, max=100, help="Bases to train: 1, or 3 with --full.")] = None,
    base_bytes: Annotated[int | None, Option(min=1024, help="Bytes that each base reads.")] = None,
    arm_bytes: Annotated[int | None, Option(min=1024, help="Bytes that each arm reads, replays included.")] = None,
    changes: Changes = None,
    plot: Plot = None,
    as_json: Json = False,
    device: Device = None,
    seed: Seed = None,
    cache: Cache = None,
) -> None:
    """Test ways of not forgetting on fresh models, and plot gain against forgetting in probe.png."""
    from nightlab.learner.pictures import check_picture_path, draw_probe, save_picture
    from nightlab.learner.probe.findings import describe_findings
    from nightlab.learner.probe.plan import Plan, run_probe

    check_picture_path(plot, "probe.png")
    plan = Plan.of(preset, changes or [], full, seeds, base_bytes, arm_bytes)
    findings = run_probe(plan, paths or [], new or [], _settings(context))
    say(findings.model_dump_json() if as_json else describe_findings(findings))
    note(f"Wrote {save_picture(draw_probe(findings), plot, 'probe.png')}")
