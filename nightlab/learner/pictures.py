"""The learner's plots."""

import io
from pathlib import Path

from nightlab.drawing import drawing
from nightlab.errors import LabError
from nightlab.files import write_atomically
from nightlab.learner.probe.findings import MOST_FORGETTING, QUALIFYING, Findings
from nightlab.learner.state import Manifest
from nightlab.text import one_line

SIGNATURE = "nightlab learner"
MOST_NAMED, DPI = 10, 110


def check_picture_path(named: Path | None, default: str) -> Path:
    """A file that the user did not name is replaced only if it is one of these plots."""
    path = named or Path(default)
    if path.suffix.lower() != ".png" or path.is_dir() or not path.parent.is_dir():
        raise LabError(f"A plot can't be written to {path}. Give -o a name that ends in .png, in a folder that exists.")
    if named is None and path.exists() and SIGNATURE.encode() not in path.read_bytes()[:256]:
        raise LabError(f"{path} is not nightlab's, so it is left alone. Name another file with -o.")
    return path


def save_picture(image: bytes, named: Path | None, default: str) -> Path:
    write_atomically(path := check_picture_path(named, default), image)
    return path


def draw_history(manifest: Manifest) -> bytes:
    checks, state = manifest.checks, manifest.latest.state
    megabytes = [check.read / 1e6 for check in checks]
    with drawing(image := io.BytesIO(), (12, 8), DPI, SIGNATURE) as figure:
        axes = figure.subplot_mosaic("LLLU;EPDC", height_ratios=[2, 1])
        subjects = sorted(state.subjects, key=lambda name: -state.subjects[name].read)[:MOST_NAMED]
        curves = {name: [(c.read / 1e6, c.losses[name]) for c in checks if name in c.losses] for name in subjects}
        lines = {
            name: axes["L"].plot(*zip(*points, strict=True), ".-", ms=3)[0] for name, points in curves.items() if points
        }
        axes["L"].legend(lines.values(), [one_line(name, 30) for name in lines], frameon=False, ncols=2)
        axes["L"].set(title="held-out loss", xlabel="MB read", ylabel="nats a byte")
        for name, title in (
            ("experts", "experts"),
            ("pace", "share of the rate"),
            ("depth", "mean depth"),
            ("context", "context"),
        ):
            axes[name[0].upper()].plot(megabytes, [getattr(check, name) for check in checks])
            axes[name[0].upper()].set(title=title, xlabel="MB read")
        experts = state.experts
        axes["U"].bar(
            [each.id for each in experts],
            [each.share * len(state.working_set) for each in experts],
            color=["C1" if each.born else "C0" for each in experts],
        )
        axes["U"].set(title="share of recent working sets", xlabel="expert (born later: orange)")
    return image.getvalue()


def draw_probe(findings: Findings) -> bytes:
    """A line for each arm joins its rates, as the mean of the seeds."""
    with drawing(image := io.BytesIO(), (3 + 5 * len(findings.trials), 5.5), DPI, SIGNATURE) as figure:
        for axes, trial in zip(
            figure.subplots(1, len(findings.trials), squeeze=False)[0], findings.trials, strict=True
        ):
            axes.set_yscale("symlog", linthresh=0.1)
            for index, (arm, points) in enumerate(trial.curves().items()):
                is_default = arm == "default"
                marker, size = ("*", 13) if is_default else ("os^"[index // 10], 5)
                axes.plot(*zip(*points, strict=True), marker=marker, ms=size, lw=1, label=arm, zorder=2 + is_default)
            axes.axhline(MOST_FORGETTING, color="grey", ls=":")
            axes.axvline(QUALIFYING * trial.best_gain, color="grey", ls=":")
            axes.set_yticks(ticks := [0, MOST_FORGETTING, 0.1, 0.3, 1, 3], [f"{each:g}" for each in ticks])
            axes.autoscale()
            axes.set(title=f"reading {one_line(trial.subject, 30)}", xlabel="gain (nats a byte)", ylabel="forgetting")
        figure.legend(*axes.get_legend_handles_labels(), loc="outside right center", frameon=False)
        figure.suptitle(
            f"Best is low and right: past {QUALIFYING:.0%} of the best gain, and under {MOST_FORGETTING} nats"
        )
    return image.getvalue()
