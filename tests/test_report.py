"""Reports, from run folders that are made up here so that every shape of result is cheap to have."""

import csv
import json
import re
import shutil
import subprocess
import sys
from html.parser import HTMLParser
from pathlib import Path
from urllib.parse import unquote
from xml.etree import ElementTree

import matplotlib
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from matplotlib.image import imread
from outcomes import contents
from small import SCORED_ATTACKS

import fedsemi
from fedsemi.core.records import Claim, Finding, TrainingSummary
from fedsemi.report.comparison import Point, Spread, compared_entries, configurations, pareto_front
from fedsemi.report.evidence import histogram_of, read_evidence
from fedsemi.report.write import rebuild_report, write_run_report, write_sweep_report
from fedsemi.results.result import Result, Row, SweepCell, SweepResult, Timing, scores_path
from fedsemi.runner.folder import write_scenario
from fedsemi.scenario.catalog import ATTACKS
from fedsemi.scenario.load import Draft
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.curves import Gaussian

MARKUP = '<script>alert("$x^$")</script> & 数据\x07'
TIMING = Timing(total_s=2, trials_s=1)
quick = settings(max_examples=150)


def made_up_run(
    folder, keys=None, *, rounds=(10,), attacks=("semi",), trials=400, claim=4.0, covers="round", bound=2.5,
    accuracy=0.8, loss=0.5, scores=None, canary=None, **fields,
):  # fmt: skip
    scenario = Scenario.model_validate(Draft({}).overridden(keys or {}).values)
    write_scenario(folder, scenario)
    (folder / "scores").mkdir()
    rng, rows, fprs = np.random.default_rng(0), [], np.geomspace(1e-9, 1, 50)
    np.savez(folder / "scores" / "claim.npz", fpr=fprs, tpr=Gaussian(1).power(fprs))
    for round_ in rounds:
        saved = {} if canary is None else {"canary": canary}
        for place, attack in enumerate(attacks, 1):
            absent, present = scores or (rng.normal(size=trials), rng.normal(1 / place, size=trials))
            saved |= {f"{attack}.absent": absent, f"{attack}.present": present}
            lower = bound / place * (round_ or 1) / (rounds[-1] or 1)
            rows.append(
                Row(
                    round=round_, attack=attack, trials=trials, epsilon_lower=lower, epsilon_gaussian=1.5 * lower,
                    epsilon_ceiling=6.25, auc=0.7 if len(absent) else None, accuracy=accuracy, epsilon_predicted=3.9,
                    tpr_at_fpr={"0.001": None, "0.01": 0.1} if len(absent) else {}, tau_hit_rate=None,
                )
            )  # fmt: skip
        np.savez(scores_path(folder, round_), **saved)
    unit, observer = scenario.mechanism.unit, scenario.mechanism.observers[0]
    values = {
        "verdict": "not-refuted" if claim else "no-claim",
        "exceeded": None,
        "p_value": claim and 0.5,
        "confidence": 0.95,
        "epsilon_lower": bound,
        "claim": Claim(epsilon=claim, delta=1e-5, unit=unit, neighbours="add-remove", covers=covers, observer=observer),
        "training": TrainingSummary(
            epsilon=claim and claim * (1 if covers == "run" else 3), accuracy=accuracy, loss=loss
        ),
        "rows": rows,
        "findings": [],
        "notes": ["A note."],
        "stopped_early": False,
        "predicted_by_round": None,
        "timing": TIMING,
        "show_data": True,
        "versions": {"torch": "9.9"},
    }
    (folder / "result.json").write_text(
        Result(folder=folder, **{"epsilon_gaussian": 4.3} | values | fields).to_json(), encoding="utf-8"
    )
    return fedsemi.load(folder)


def made_up_sweep(folder, cells, verdict="not-refuted", p_value=1.0):
    """Each cell is its settings, with either an error or the arguments of `made_up_run`."""
    made = [
        SweepCell(name=f"cell-{place}", settings=keys, result=None, error=outcome)
        if isinstance(outcome, str)
        else SweepCell(
            name=f"cell-{place}", settings=keys, result=made_up_run(folder / f"cell-{place}", keys, **outcome)
        )
        for place, (keys, outcome) in enumerate(cells)
    ]
    folder.mkdir(exist_ok=True)
    (folder / "sweep.json").write_text(json.dumps({"format": 1}))
    sweep = SweepResult(verdict=verdict, p_value=p_value, cells=made, timing=TIMING, show_data=True, folder=folder)
    (folder / "result.json").write_text(sweep.to_json(), encoding="utf-8")
    return fedsemi.load(folder)


class Parsed(HTMLParser):
    def __init__(self, folder):
        super().__init__()
        self.tags, self.addresses, self._pieces = [], [], []
        self.feed((folder / "report.html").read_text(encoding="utf-8"))
        self.text = " ".join(" ".join(self._pieces).split())

    def handle_starttag(self, tag, attrs):
        self.tags.append(tag)
        self.addresses += [value for name, value in attrs if name.endswith(("href", "src"))]

    def handle_data(self, data):
        if self.tags and self.tags[-1] not in ("style", "title"):
            self._pieces.append(data)


def table(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def plot_texts(folder):
    """The words of each plot, which must be well-formed XML."""
    return {
        path.stem: " ".join(" ".join(ElementTree.parse(path).getroot().itertext()).split())
        for path in (folder / "plots").glob("*.svg")
    }


def test_a_page_leads_with_the_verdict_and_needs_nothing_else(tmp_path):
    images = np.linspace(-1, 1, 2 * 3 * 8 * 8, dtype=np.float32).reshape(2, 3, 8, 8)
    write_run_report(made_up_run(tmp_path, rounds=(1, 2, 3), attacks=("semi", "loss-diff"), canary=images))
    page = Parsed(tmp_path)
    assert page.text.startswith("Not refuted The worst round's true ε is between 2.50 and 4.00")
    assert re.search(
        r"62% of the claim.*95% confidence.*semi headline models 3 2\.50 3\.75 6\.25.*A note\..*torch 9\.9", page.text
    )
    assert str(ATTACKS["loss-diff"].view) in page.text and "covers more than" not in page.text
    assert "script" not in page.tags and all(address.startswith(("#", "data:")) for address in page.addresses)
    plots = plot_texts(tmp_path)
    assert set(plots) == {"leakage", "roc", "scores", "attacks"} and page.tags.count("svg") == 4
    assert all(word in plots["leakage"] for word in ("claimed 4.00", "predicted", "accuracy", "(conditional)"))
    picture = imread(tmp_path / "plots" / "canary.png")
    assert picture[0, 0, 0] == 0 and picture[-1, -1, 2] == 1
    rows = table(tmp_path / "rounds.csv")
    assert len(rows) == 6 and float(rows[4]["epsilon_lower"]) == 2.5
    assert (rows[4]["round"], rows[4]["tpr_at_fpr_0.001"], rows[4]["tpr_at_fpr_0.01"]) == ("3", "", "0.1")


TIED, HUGE = np.ones(400), np.r_[-np.inf, np.linspace(-1, 1, 398) * 1.7e308, np.inf]
SHAPES = {
    "no claim": ({"claim": None, "bound": 0.0}, "there is no claim to test"),
    "refuted": (
        {"verdict": "refuted", "exceeded": "epsilon", "refutes": ["round"], "p_value": 0.0, "bound": 5.0},
        "at least 5.00, where 4.00",
    ),
    "one run": ({"keys": {"audit.game": "one-run"}, "rounds": (None,)}, "holds .* canaries"),
    "one side": ({"keys": {"audit.game": "one-run"}, "rounds": (None,), "scores": (TIED[:0], TIED)}, "ceiling"),
    "mean": ({"keys": {"audit.game": "mean"}, "claim": None, "accuracy": None, "loss": None}, "running mean"),
    "auto": ({"predicted_by_round": {9: 1.0, 10: 2.0}}, "Leakage by round"),
    "long": ({"rounds": range(1, 301), "attacks": SCORED_ATTACKS, "trials": 4}, "All 3,900 rows"),
    "tied": ({"scores": (TIED, TIED)}, "canary absent"),
    "huge": ({"scores": (HUGE, HUGE), "claim": 1e12}, "off the scale"),
    "local": ({"keys": {"privacy.mechanism": "local"}}, "each client's own message. This audit saw no more"),
    "dp-sgd": (
        {"keys": {"privacy.mechanism": "dp-sgd"}},
        "every step of each client's training. This audit saw no more",
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("shape", "expected"), SHAPES.values(), ids=SHAPES)
def test_every_shape_of_result_has_a_page(tmp_path, shape, expected):
    write_run_report(made_up_run(tmp_path, **shape))
    text = Parsed(tmp_path).text
    assert re.search(expected, text) and not re.search(r"\b(None|nan|inf)\b", text)
    assert "attacks" in plot_texts(tmp_path)
    assert (tmp_path / "report.html").stat().st_size < 250_000


def test_the_roc_follows_the_scores_and_the_page_does_not_grow_with_them(tmp_path):
    few, many = (made_up_run(tmp_path / str(trials), trials=trials) for trials in (5_000, 500_000))
    fprs, tprs = read_evidence(many).rocs["semi"]
    assert tprs[fprs > 1e-3] == pytest.approx(Gaussian(1).power(fprs[fprs > 1e-3]), rel=0.1)
    assert len(many._repr_html_()) < 1.2 * len(few._repr_html_())


def test_a_notebook_keeps_its_styles_and_its_matplotlib_settings(tmp_path):
    result = made_up_run(tmp_path)
    plain = result._repr_html_()
    with matplotlib.rc_context({"text.usetex": True, "font.size": 30}):
        assert result._repr_html_() == plain
        assert matplotlib.rcParams["font.size"] == 30
    (style,) = re.findall(r"<style.*?>(.*?)</style>", plain, re.DOTALL)
    rules = re.findall(r"([^{}]+)\{", re.sub(r"/\*.*?\*/|@media[^{]*\{", "", style))
    assert rules and all(part.strip().startswith(".fedsemi") for rule in rules for part in rule.split(","))
    assert "<body" not in plain and not (tmp_path / "plots").exists()


@pytest.mark.filterwarnings("error")
def test_users_text_stays_text(tmp_path):
    finding = Finding(kind="metrics", message=MARKUP)
    cells = [
        ({"data.source": MARKUP, "training.dropout": 0.5}, {"findings": [finding], "notes": [MARKUP]}),
        ({"data.source": "=1+1", "training.dropout": 0.5}, {}),
        ({"data.source": " @SUM(A1)", "training.dropout": -0.5}, f"-{MARKUP}\nsecond line"),
    ]
    sweep = made_up_sweep(tmp_path, cells, verdict=None)
    rebuild_report([tmp_path], None)
    for folder in (tmp_path, tmp_path / "cell-0"):
        page = Parsed(folder)
        assert "script" not in page.tags and MARKUP[:-1] in page.text
    assert MARKUP[:-1] in plot_texts(tmp_path)["accuracy-claimed-round-client"]
    rows = table(tmp_path / "summary.csv")
    assert [row["data.source"] for row in rows[1:]] == ["'=1+1", "' @SUM(A1)"]
    assert rows[2]["training.dropout"] == "-0.5" and rows[2]["error"].startswith("'-<script>")
    assert "<script" not in sweep._repr_html_()


def test_a_sweep_has_a_row_for_each_cell_and_pools_its_seeds(tmp_path):
    cells = [
        ({"privacy.noise_multiplier": noise, "seed": seed}, {"claim": 4 / noise, "accuracy": accuracy + seed / 10})
        for noise, accuracy in ((1.0, 0.6), (2.0, 0.7))
        for seed in (0, 1)
    ]
    failure = ({"privacy.noise_multiplier": 3.0, "seed": 0}, "It diverged.")
    write_sweep_report(made_up_sweep(tmp_path, [*cells, failure], verdict=None))
    rows = table(tmp_path / "summary.csv")
    columns = ("privacy.noise_multiplier", "seed", "verdict", "epsilon_lower", "claim_epsilon", "training_epsilon")
    assert [rows[2][name] for name in columns] == ["2.0", "0", "not-refuted", "2.5", "2.0", "6.0"]
    assert [rows[4][name] for name in (*columns, "error")] == ["3.0", "0", "failed", "", "", "", "It diverged."]
    text = Parsed(tmp_path).text
    assert text.startswith("Incomplete") and "It diverged." in text
    assert "0.650 0.600–0.700 – 2 " in text and "0.750 0.700–0.800 claimed, audited, accountant" in text


def test_a_sweep_whose_cells_all_failed_says_so(tmp_path):
    write_sweep_report(made_up_sweep(tmp_path, [({"seed": seed}, "No.") for seed in (0, 1)], None, None))
    assert "2 of the cells failed" in Parsed(tmp_path).text
    assert [row["verdict"] for row in table(tmp_path / "summary.csv")] == ["failed"] * 2


def test_scopes_units_and_utilities_never_share_a_plot(tmp_path):
    runs = [
        made_up_run(tmp_path / "once"),
        made_up_run(tmp_path / "sampled", {"canary.participation": "sampled"}, covers="run", rounds=(None,)),
        made_up_run(tmp_path / "record", {"privacy.mechanism": "dp-sgd"}, accuracy=None),
    ]
    rebuild_report([run.folder for run in runs], tmp_path / "out")
    numbered = {
        path.stem: {text.text for text in ElementTree.parse(path).iter() if "7.5px" in text.get("style", "")}
        for path in (tmp_path / "out" / "plots").glob("*.svg")
    }
    assert numbered == {
        **{f"{name}-round-client": {"1"} for name in ("accuracy-claimed", "accuracy-audited", "gap")},
        **{f"{name}-run-client": {"2"} for name in ("accuracy-claimed", "accuracy-audited", "gap")},
        **{f"{name}-round-record": {"3"} for name in ("loss-claimed", "loss-audited", "gap")},
        "accuracy-accountant-run-client": {"1", "2"},
        "loss-accountant-run-record": {"3"},
    }
    text = Parsed(tmp_path / "out").text
    assert "62% †" in text and "privacy.mechanism = dp-sgd" in text


def test_a_comparison_is_labelled_by_what_differs(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    first = made_up_run(tmp_path / "a #1", {"privacy.delta": 1e-6, "compute.workers": 2})
    write_run_report(first)
    sweep = made_up_sweep(tmp_path / "b", [({"seed": 0}, {}), ({"seed": 1}, {}), ({"seed": 2}, "No.")], None)
    page = rebuild_report([first.folder, sweep.folder, sweep.folder / "cell-0"], None)
    rows = table(page.parent / "summary.csv")
    assert page.parent.parent == Path("runs") and len(rows) == 4
    assert list(rows[0])[:4] == ["cell", "seed", "privacy.delta", "verdict"]
    parsed = Parsed(page.parent)
    assert "differ in δ" in parsed.text
    (address,) = (address for address in parsed.addresses if not address.startswith("#"))
    assert "#" not in address and (page.parent / unquote(address)).samefile(first.folder / "report.html")


def test_runs_with_equal_settings_are_not_pooled_as_seeds(tmp_path):
    entries = compared_entries([made_up_run(tmp_path / name) for name in "ab"])
    assert [each.settings for each in configurations(entries)] == [{"folder": "a"}, {"folder": "b"}]


def test_a_folder_that_holds_something_else_is_never_written_to(tmp_path):
    first, second = (made_up_run(tmp_path / name).folder for name in "ab")
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine" / "report.html").write_text("mine")
    before = contents(tmp_path)
    for folders, out in (([first], second), ([first, second], first), ([first, second], tmp_path / "mine")):
        with pytest.raises(fedsemi.InputError, match="Choose another --out"):
            rebuild_report(folders, out)
    assert contents(tmp_path) == before


def test_a_report_replaces_an_earlier_one_and_keeps_other_files(tmp_path):
    curve, single, out = made_up_run(tmp_path / "a", rounds=(1, 2)), made_up_run(tmp_path / "b"), tmp_path / "out"
    rebuild_report([curve.folder], out)
    shutil.copy(out / "plots" / "leakage.svg", out / "plots" / "mine.svg")
    assert rebuild_report([single.folder], out) == out / "report.html"
    assert set(plot_texts(out)) == {"roc", "scores", "attacks", "mine"}
    assert not (single.folder / "report.html").exists()


def test_missing_scores_are_named(tmp_path):
    scores_path(made_up_run(tmp_path).folder, 10).unlink()
    with pytest.raises(fedsemi.InputError, match=r"round-0010\.npz"):
        rebuild_report([tmp_path], None)


def test_the_command_reads_a_moved_folder_without_its_data_or_the_engine(tmp_path):
    made_up_run(tmp_path / "old", {"data.source": "gone.csv", "model.kind": "gone:model"})
    moved = (tmp_path / "old").rename(tmp_path / "new")
    command = [sys.executable, "-X", "importtime", "-m", "fedsemi", "report", moved]
    imports = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "matplotlib.figure" in imports and not re.search(r"\| +(torch|flwr|ray|matplotlib\.pyplot)\b", imports)
    assert "gone.csv" in Parsed(moved).text


@quick
@given(*[st.lists(st.floats(allow_nan=False), min_size=1, max_size=30)] * 2)
def test_a_histogram_holds_every_score_on_a_finite_axis(absent, present):
    histogram = histogram_of(np.sort(absent), np.sort(present))
    assert np.abs(histogram.edges).max() < 1e4 and (np.diff(histogram.edges) > 0).all()
    for shares in histogram.shares:
        assert shares.min() >= 0 and shares.sum() == pytest.approx(1) and len(shares) == len(histogram.edges) - 1


def test_a_histogram_separates_close_scores_that_are_large():
    absent, present = histogram_of(np.full(50, 1e15), np.full(50, 1e15 + 1)).shares
    assert absent[0] == present[-1] == 1


@quick
@given(st.lists(st.tuples(st.integers(0, 5), st.integers(0, 5)), max_size=12), st.sampled_from(["accuracy", "loss"]))
def test_the_pareto_front_is_what_nothing_beats(costs, utility):
    sign = -1 if utility == "accuracy" else 1
    points = [Point(place, Spread(x, x, x), Spread(sign * y, 0, 0)) for place, (x, y) in enumerate(costs)]
    unbeaten = {
        place for place, (x, y) in enumerate(costs) if not any(u <= x and v <= y and (u, v) != (x, y) for u, v in costs)
    }
    assert {point.configuration for point in pareto_front(points, utility)} == unbeaten


def test_runs_sized_for_one_epsilon_compete_on_accuracy_alone():
    worse, better = (Point(None, Spread(x, x, x), Spread(y, y, y)) for x, y in ((0.9994, 0.5), (0.9998, 0.6)))
    assert pareto_front([worse, better], "accuracy") == [better]
