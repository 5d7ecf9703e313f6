"""What a reader is told of an aimed audit. The run folders are made up, with curves whose violations are known."""

import re
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from test_report import Parsed, made_up_run, plot_texts, table

import fedsemi
from fedsemi.core.records import TrainingSummary
from fedsemi.report import wording
from fedsemi.report.lead import Lead
from fedsemi.report.numbers import apart
from fedsemi.report.terminal import print_result
from fedsemi.report.write import rebuild_report, write_run_report
from fedsemi.results.result import Row, SweepCell, SweepResult, scores_path
from fedsemi.runner.notes import outcome_notes
from fedsemi.scenario.catalog import CANARIES
from fedsemi.scenario.load import Draft
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.curves import Gaussian

REFUTED = {"verdict": "refuted", "p_value": 1e-6}
FPRS = np.geomspace(1e-9, 1, 50)


def aimed_run(folder, keys=None, *, lower=3.9, run=11.0, shift=0.98, observer="models", claim=4.0, **fields):
    """The claim is a Gaussian shift of 1, with ε = 12 for the run; `semi` certifies 1.25."""
    result = made_up_run(folder, {"audit.attacks": ["semi", "aimed"]} | (keys or {}), bound=1.25, claim=claim)
    saved = dict(np.load(scores_path(folder, 10)))
    np.savez(scores_path(folder, 10), **saved, **{"aimed.fpr": FPRS, "aimed.tpr": Gaussian(shift).power(FPRS)})
    by_round = {"aimed.rounds": [1, 20], "aimed.certified": [1.0, run or 0], "aimed.claimed": [np.nan, 12.0]}
    np.savez(scores_path(folder, None), **by_round)
    row = Row(
        round=10, attack="aimed", observer=observer, trials=300, epsilon_lower=lower, epsilon_gaussian=None,
        epsilon_ceiling=690.0,
    )  # fmt: skip
    changed = {
        "rows": [*result.rows, row],
        "epsilon_lower": lower,
        "claim": result.claim.model_copy(update={"observer": observer}),
        "training": result.training.model_copy(update={"epsilon_lower": run, "composed_steps": run and 20}),
    }
    (folder / "result.json").write_text(result.model_copy(update=changed | fields).to_json(), encoding="utf-8")
    return fedsemi.load(folder)


@pytest.fixture
def printed(capsys, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")

    def printed(result):
        print_result(result)
        lines = [line for line in capsys.readouterr().out.splitlines() if not line.startswith("Report:")]
        assert max(map(len, lines)) <= 80
        return " ".join(" ".join(lines).split())

    return printed


CASES = {
    "tight": ({}, r"Not refuted\.? This round's true ε is between 3\.90 and 4\.00, if .* is tight: .* 97% of it"),
    "weak": ({"lower": 1.9}, r"Not refuted.* too weak to say .* only 47% .* raise audit\.pairs"),
    "near miss": (
        {"lower": 4.001, "p_value": 0.00101},
        r"Not refuted.* 4\.001, above the claimed 4\.000.*p ≤ 0\.0011",
    ),
    "by ε": (
        {"lower": 4.004, "refutes": ["round"], **REFUTED},
        r"Refuted\.? This round leaks .* at least 4\.004, where 4\.000 is claimed.* test of one round .* do not rely",
    ),
    "by curve": (
        {"lower": 3.38, "shift": 2, "refutes": ["round"], **REFUTED},
        r"Refuted\.? This round leaks .* rate of 1\.0e-9, aimed .* at least 110\.25 times .* at most 5[01]% of the",
    ),
    "by the run": (
        {"run": 15.0, "refutes": ["run"], **REFUTED},
        r"Refuted\.? The whole run leaks .* 15\.00, where 12\.00 is claimed.* test of the whole run .* share a 0\.1%",
    ),
    "no noise": (
        {"lower": 690.3, "run": None, "claim": None},
        r"No claim\.? This round's true ε is at least 690\.30.* cap of the arithmetic",
    ),
    "local": (
        {"keys": {"privacy.mechanism": "local"}, "observer": "messages"},
        r"Not refuted.* own message\. Seeing that, aimed certifies ε ≥ 3\.90\. Seeing global models .* ε ≥ 1\.25",
    ),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("shape", "opening"), CASES.values(), ids=CASES)
def test_the_page_and_the_terminal_say_the_same(tmp_path, printed, shape, opening):
    result = aimed_run(tmp_path, **shape)
    write_run_report(result)
    composed = result.training.epsilon_lower is not None
    for text in (Parsed(tmp_path).text, printed(result)):
        assert re.match(opening, text) and not re.search(r"\b(None|nan|inf)\b|p = 0\.5", text)
        assert re.search(r"What the worst client could leak.*(\*aimed|aimed headline).*What this canary leaks", text)
        assert (wording.COMPOSED_CAVEAT in text) == composed
        assert ("This round's true ε is between" in text) == bool(
            "round" not in result.refutes and result.claim.epsilon and result.epsilon_lower < 4
        )
    assert set(plot_texts(tmp_path)) == {"certified", "roc", "scores", *["whole-run"] * composed}


def test_a_violation_in_independent_trials_is_measured(tmp_path):
    rng = np.random.default_rng(0)
    scores = rng.normal(size=20_000), rng.normal(1.25, size=20_000)
    found = Lead(made_up_run(tmp_path, trials=20_000, scores=scores, refutes=["round"], **REFUTED)).violation
    assert found.noise_share == pytest.approx(0.8, abs=0.07) and found.times > 1.2


def test_a_refutation_that_no_row_shows_quotes_no_figure(tmp_path):
    lead = Lead(aimed_run(tmp_path, refutes=["round"], **REFUTED))
    assert lead.violation is None and "does better than" in lead.sentence and "3.90" not in lead.standings[0].figure


@given(*[st.floats(0, 1e12, allow_subnormal=False)] * 2)
@example(4.3785, 4.3772)
@example(4.371, 4.374)
@example(0.0099999, 1.0)
def test_rounding_keeps_a_lower_bound_low_and_the_order_true(lower, claimed):
    low, high = map(float, apart(lower, claimed))
    assert 0.5 * lower <= low <= lower
    assert lower == claimed or (low > high, low < high) == (lower > claimed, lower < claimed)


def test_tables_keep_their_old_columns_in_place(tmp_path):
    old = shutil.copytree(Path(__file__).parent / "stored" / "format-1", tmp_path / "old")
    new = aimed_run(tmp_path / "new", run=15.0, refutes=["run"], **REFUTED)
    write_run_report(new)
    rows = table(new.folder / "rounds.csv")
    columns = [*table(old / "rounds.csv")[0], "observer", "composed_steps"]
    assert list(rows[1])[: len(columns)] == columns
    assert (rows[1]["attack"], rows[1]["auc"], rows[1]["tpr_at_fpr_0.01"]) == ("aimed", "", "")
    rebuild_report([old, new.folder], tmp_path / "both")
    before, after = table(tmp_path / "both" / "summary.csv")
    added = list(after)[list(after).index("error") + 1 : list(after).index("auc")]
    assert [after[name] for name in added] == ["run", "3.9", "1.25", "15.0", "20", "models", "models", ""]
    assert before["epsilon_aimed"] == "" and before["epsilon_canary"] == before["epsilon_lower"]
    assert (
        "Refuted: run" in Parsed(tmp_path / "both").text and wording.COMPOSED_CAVEAT in Parsed(tmp_path / "both").text
    )


def test_a_sweep_fits_a_terminal_and_marks_a_refuted_claim(tmp_path, printed):
    shapes = [{}, {"lower": 3.38, "refutes": ["round"], **REFUTED}]
    keys = {"privacy.noise_multiplier": 1.0, "training.clients_per_round": 10, "server.optimiser": "adam"}
    cells = [
        SweepCell(name=str(place), settings=keys, result=aimed_run(tmp_path / str(place), **shape))
        for place, shape in enumerate(shapes)
    ]
    text = printed(SweepResult(**REFUTED, cells=cells, timing=cells[0].result.timing, folder=tmp_path))
    assert "not-refuted 4.00 3.90 models 1.25 12.00 11.00" in text and "refuted: curve ✗4.00 3.38" in text
    assert wording.COMPOSED_CAVEAT in text


def scenario_with(keys):
    return Scenario.model_validate(Draft({}).overridden(keys).values)


@pytest.mark.parametrize(
    ("keys", "lever"),
    [
        ({"audit.attacks": ["semi", "aimed"]}, "raise audit.pairs"),
        ({"audit.stop_early": True}, "turn off audit.stop_early"),
        ({"audit.attacks": ["semi"]}, 'add "aimed"'),
        ({"audit.game": "full"}, "raise audit.trials"),
        ({"audit.game": "one-run"}, "raise audit.canaries"),
    ],
)
def test_advice_names_the_lever_that_helps(keys, lever):
    assert lever in wording.advice(scenario_with(keys))


def test_the_notes_say_what_a_composed_bound_assumes(tmp_path):
    result = aimed_run(tmp_path)
    composed_row = result.rows[1].model_copy(update={"composed_steps": 3})

    def assumes(rows, training):
        notes = outcome_notes(result.scenario, result.claim, rows, training, 1, 1, False, None, None)
        return wording.COMPOSED_CAVEAT in notes

    assert assumes(result.rows, result.training) and assumes([composed_row], TrainingSummary())
    assert not assumes(result.rows, TrainingSummary())


def test_each_canary_has_its_own_words(tmp_path):
    claim = made_up_run(tmp_path).claim
    sentences = {wording.canary_sentence(scenario_with({"canary.kind": kind}), claim) for kind in CANARIES}
    assert len(sentences) == len(CANARIES) and not any("your own code" in sentence for sentence in sentences)
