import json
import re
import shutil
import subprocess
from contextlib import contextmanager
from dataclasses import asdict, replace

import pytest
from conftest import SHARED, nightlab
from playwright.sync_api import expect

from bench.morning import TAG, chromium, made_up_night
from nightlab.errors import LabError
from nightlab.lab import Lab
from nightlab.night.init import init_lab
from nightlab.night.morning import NO_DIFF, Reporter, diffs_of, show_run, write_report
from nightlab.night.night import open_night
from nightlab.night.repository import Repository
from nightlab.record import page
from nightlab.record.board import Board
from nightlab.record.ledger import Audit, Edit, Ledger, Run
from nightlab.record.summary import running_seconds, summarize_night
from nightlab.referee.outcome import Outcome
from nightlab.settings import load_settings

MARKUP = "</script><!-- runs --><img src=x onerror=alert(1)> $x^$ {{ 7*7 }} 猫"
# Scores better the nearer STRENGTH is to 1, without torch.
SCRIPT = """\
import time
from pathlib import Path
import numpy as np
from nightlab.referee.session import open_session
STRENGTH = {strength}  # {markup}
session = open_session(Path())
session.start_clock()
for step in range(1, 21):
    session.tell("curve", loss=5 - STRENGTH + 1 / step)
    time.sleep(0.005)
print({markup!r}, "\\x1b[2J")
logits = STRENGTH * np.log(np.load(session.rules.public + "/unigram.npy") + 1, dtype="float32")
class Player:
    def nats(self, batch):
        return np.log(np.exp(logits).sum()) - logits[batch[:, 1:]]
    def logits(self, rows, columns):
        return np.tile(logits, (len(rows), 1))
session.score(Player(), 64, 0, save=lambda path: None)
"""
FILE = f"commit\tval_bpb\tstatus\tnotes\na\t1.5\tkeep\tfirst\n<b>\t1.2\tkeep\t{MARKUP}\nc\t0\t<i>\tthird\n"


def script(strength):
    return SCRIPT.format(strength=strength, markup=MARKUP).encode()


def new_lab(folder):
    init_lab(folder)
    Lab(folder).make_state()
    return Lab(folder)


@pytest.fixture(scope="module")
def finished_lab(tmp_path_factory):
    """A real night: 0 the baseline, 1 a keep, 2 a discard, 3 a crash that was repaired and kept, 4 a crash."""
    lab = new_lab(tmp_path_factory.mktemp("morning") / "my läb")
    lab.script.write_bytes(script(0.3))
    Repository(lab.root).run("commit", "-am", "A quick script")
    with open_night(lab, load_settings(lab.root), "one") as night:

        def experiment(proposer, strength, description, **more):
            night.start(Edit(proposer, script(strength), night.script, description, **more))
            return night.finish()

        for _ in range(3):
            night.start_repeat()
            night.finish()
        experiment("claude", 0.6, f"stronger {MARKUP}")
        experiment("claude", 0.1, "weaker")
        crash = experiment("claude", "oops", "strongest")
        best = experiment("claude", 0.9, "strongest; repair", repairs=crash.id)
        last = experiment("search", "1 / 0", "infinite")
        set_aside = replace(last, id=None, status="disturbed", verdict="A pause took 9 s from it.")
        night.ledger.add(night.ledger.night("one"), set_aside, night.ledger.outcome(last))
        night.ledger.charge("one", 1.25)
        night.ledger.add_audit("one", Audit(best.commit, [2, 2, 2], [1.9, 1.9, 1.9], 0.1, 0.02, 0.11, 30))
    return lab


@pytest.fixture
def lab(finished_lab, tmp_path):
    return Lab(shutil.copytree(finished_lab.root, tmp_path / "läb"))


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@contextmanager
def reporting(lab, tag="one"):
    with Ledger(lab.ledger) as ledger:
        yield Reporter(lab, Repository(lab.root), ledger, tag), ledger


@contextmanager
def opened(browser, path, **options):
    """Fails if the page errs, breaks its own policy or fetches anything."""
    events = []
    with browser.new_page(**options) as tab:
        for event in ("pageerror", "console", "request", "dialog"):
            tab.on(event, lambda what: events.append(getattr(what, "url", what)))
        tab.goto(path.as_uri())
        yield tab
        assert tab.locator("img").count() == 0
    assert events == [path.as_uri()]


def column(tab, name):
    return tab.locator(f"td.{name}").all_inner_texts()


def runs_of(lab):
    with Ledger(lab.ledger) as ledger:
        return ledger.runs("one")


def test_the_board_of_a_night_leads_with_the_level(lab):
    last = runs_of(lab)[-1]
    assert f"level {last.level:.6f} ±" in nightlab("board", cwd=lab.root).stdout.splitlines()[1]
    shown = json.loads(nightlab("board", "--json", cwd=lab.root).stdout)
    assert (shown["incumbent"]["level"], shown["noise"], shown["within_noise"]) == (last.level, last.noise, [])
    assert [row["status"] for row in shown["rows"]] == ["keep", "keep", "discard", "keep", "crash"]
    assert Board.of_lab(lab, "one", noise=9).within_noise == {1, 3}


@pytest.mark.parametrize(("width", "height", "scheme"), [(1280, 720, "light"), (360, 740, "dark")])
def test_the_first_screen_says_what_happened(lab, browser, width, height, scheme):
    with reporting(lab) as (reporter, _):
        path = reporter.update()
    with opened(browser, path, viewport={"width": width, "height": height}, color_scheme=scheme) as tab:
        header = tab.locator("header")
        for fact in (f"fell by {runs_of(lab)[-1].gain:.2f}"[:-1], "0.1000 ± 0.0200", "2 of 4", "$1.25", "training"):
            expect(header).to_contain_text(fact)
        assert header.bounding_box()["y"] + header.bounding_box()["height"] < height
        tab.locator("tr.row").nth(1).click()
        expect(tab.locator(".opened figure .this")).to_have_count(2)  # the curve and its legend
        expect(tab.locator("#curves .first")).to_have_count(2)
        assert tab.evaluate("document.documentElement.scrollWidth") <= width
        red = int(re.search(r"\d+", tab.evaluate("getComputedStyle(document.body).backgroundColor"))[0])
        assert (red < 50) == (scheme == "dark")
        subprocess.run(tab.locator(".adopt code").inner_text().split(), cwd=lab.root, check=True)
    assert lab.script.read_bytes() == script(0.9)


def test_the_table_sorts_filters_and_opens_runs(lab, browser):
    assert nightlab("report", cwd=lab.root).stdout.count("Wrote") == 2
    assert (lab.root / "progress.png").read_bytes().startswith(b"\x89PNG")
    with opened(browser, lab.root / "report.html") as tab:
        assert column(tab, "run") == list("01234")
        assert column(tab, "proposer") == ["baseline", "claude", "claude", "claude", "search"]
        for order in ("31024", "20134"):
            tab.click("th.score button")
            assert column(tab, "run") == list(order)
        for kind in ("repeat 2", "disturbed", "repaired"):
            tab.locator(".filters").get_by_text(kind).click()
        assert len(column(tab, "run")) == len(runs_of(lab))

        tab.fill("input", "REPAIR keep")
        assert column(tab, "run") == ["3"]
        tab.locator("td.description button").press("Enter")
        for told in ("+STRENGTH = 0.9", "earlier attempt", "NameError", "Sandbox protections"):
            expect(tab.locator(".opened")).to_contain_text(told)

        plot = tab.locator("#progress svg[role=img]")
        plot.click(position={"x": plot.bounding_box()["width"] - 30, "y": 300})
        expect(tab.locator(".opened")).to_contain_text("ZeroDivisionError")


def test_text_from_agents_and_logs_stays_text(lab, browser):
    with reporting(lab) as (reporter, _), opened(browser, reporter.finish()) as tab:
        tab.locator("tr.row").nth(1).click()
        for place in ("#kept summary", "#kept .diff", "tr.row:has(+ .opened)", ".opened .log"):
            expect(tab.locator(place).first).to_contain_text(MARKUP)


@pytest.mark.parametrize("count", [0, 1, 3])
def test_any_results_file_has_a_page(tmp_path, browser, count):
    file = tmp_path / "<img src=x>.tsv"
    file.write_text("\n".join(FILE.splitlines()[: count + 1]), "utf-8")
    path, picture = write_report(Lab(tmp_path), file, None, tmp_path / "new" / "page.html", 0.5)
    assert picture == tmp_path / "new" / "progress.png"
    with opened(browser, path) as tab:
        assert column(tab, "description") == ["first", MARKUP, "third"][:count]
        expect(tab.locator("#progress .band")).to_have_count(2 if count else 0)
        expect(tab.locator("#kept summary").filter(has_text="within noise")).to_have_count(count // 3)


@pytest.mark.skipif(not SHARED.exists(), reason="needs the shared data")
def test_real_files_have_pages(tmp_path, browser):
    for file in (SHARED / "data/results").glob("*.tsv"):
        (tmp_path / "progress.png").write_text("mine, which also saves drawing it")
        (path,) = write_report(Lab(tmp_path), file, None, tmp_path / "page.html", None)
        with opened(browser, path) as tab:
            expect(tab.locator("#progress .best")).to_have_count(2)
            assert len(column(tab, "run")) == len(Board.of_file(file).rows)


def test_a_users_files_are_left_alone(lab, capsys):
    files = [lab.root / "report.html", lab.root / "progress.png"]
    for file in files:
        file.write_text("my nightlab report")
    with reporting(lab) as (reporter, _):
        assert [reporter.update(), reporter.finish()] == [None, None]
    assert capsys.readouterr().err.count("left alone") == 2
    assert "report.html is not nightlab's" in nightlab("report", cwd=lab.root, status=2).stderr
    assert files[0].read_text() == "my nightlab report"

    assert write_report(lab, None, None, files[0], None) == files[:1]
    assert files[1].read_text() == "my nightlab report"
    files[1].unlink()
    assert [write_report(lab, None, None, None, None) for _ in range(2)] == [files, files]


@pytest.mark.parametrize("name", ["results.tsv", "train.py", "progress.png", ".nightlab", ".nightlab/ledger.sqlite"])
def test_the_page_never_replaces_what_it_is_made_from(lab, name):
    with pytest.raises(LabError, match="another name"):
        write_report(lab, None, None, lab.root / name, None)


def test_a_remembered_page_is_the_same_as_a_fresh_one(tmp_path, monkeypatch):
    monkeypatch.setattr(page, "MOST_FULL", 2)
    monkeypatch.setattr(page, "MOST_BRIEF", 6)
    lab = new_lab(tmp_path / "lab")
    with reporting(lab, TAG) as (reporter, ledger), reporting(lab, TAG) as (fresh, _):
        for _ in made_up_night(lab, ledger, 12):
            path = reporter.update()
        assert path.read_bytes() == fresh.report().html


def test_a_long_night_has_a_light_page(tmp_path, browser):
    lab = new_lab(tmp_path / "lab")
    with reporting(lab, TAG) as (reporter, ledger):
        runs = list(made_up_night(lab, ledger, 600))
        path = reporter.update()
    assert path.stat().st_size < 3e6  # its logs alone come to 20 MB
    with opened(browser, path) as tab:
        expect(tab.locator("tr.row")).to_have_count(600)
        tab.locator("tr.row").nth(7).click()
        for told in ("# edit 7", "step 00599", f"nightlab show {runs[7].commit[:7]} --tag {TAG} --log"):
            expect(tab.locator(".opened")).to_contain_text(told)


def test_hours_count_waits_for_the_agent_and_not_stops():
    def night(*waits):
        clock, names = (
            0,
            dict.fromkeys(("tag", "proposer", "commit", "script", "parent", "description", "verdict"), "x"),
        )
        return [Run(**names, status="keep", total_seconds=300, finished=(clock := clock + w + 300)) for w in waits]

    assert running_seconds(night(0)) == 300
    assert running_seconds(night(0, 1, 1, 200, 1)) == 1503
    assert running_seconds(night(0, 200, 400, 9000, 100)) == 2200
    assert running_seconds(night(0, 40_000)) == 600


def test_an_audit_of_an_earlier_keep_says_so(lab):
    board = Board.of_lab(lab, "one")
    stale = replace(board, audit=replace(board.audit, commit="0" * 40))
    assert ["before the last keep" in summarize_night(b, 0).figures[0].remark for b in (board, stale)] == [False, True]


def test_a_run_outside_the_sandbox_is_not_passed_over(lab):
    with reporting(lab) as (reporter, ledger):
        ledger.add(ledger.night("one"), replace(runs_of(lab)[1], id=None), asdict(Outcome("ok")))
        html = reporter.update().read_text("utf-8")
    assert "A run could: read your files" in html
    assert "held in every run" not in html


def test_show_finds_a_run_by_number_or_commit(lab):
    crash, repair = (run for run in runs_of(lab) if run.description.startswith("strongest"))
    shown = nightlab("show", 3, cwd=lab.root).stdout
    for told in ("run 3 of night one", repair.verdict, "-STRENGTH = 0.6", "+STRENGTH = 0.9", "█", MARKUP):
        assert told in shown.partition("earlier attempt 1")[0]
    assert "NameError" in shown.partition("earlier attempt 1")[2]
    assert "\x1b" not in shown
    assert show_run(lab, repair.commit[:6].upper(), "one", False) == shown.removesuffix("\n")
    assert f"Its repair is {repair.commit[:7]}" in show_run(lab, crash.commit, None, False)
    assert show_run(lab, "0", None, True).count("repeat: It scores") == 2
    assert show_run(lab, runs_of(lab)[-1].commit, None, False).startswith("run 4 ")


@pytest.mark.parametrize(("name", "tag", "why"), [("5", None, "runs 0 to 4"), ("", None, "no run"), ("0", "x", "one")])
def test_show_names_what_there_is(lab, name, tag, why):
    with pytest.raises(LabError, match=why):
        show_run(lab, name, tag, False)


def test_a_commit_that_git_has_lost_costs_only_its_diff(lab):
    kept = next(run for run in runs_of(lab) if run.parent)
    diffs = diffs_of(Repository(lab.root), [replace(kept, commit="1" * 40), kept])
    assert diffs["1" * 40] == NO_DIFF
    assert "+STRENGTH = 0.6" in diffs[kept.commit]
