"""What a paper takes from a report: frames, PDF plots, intervals over seeds, and which configuration to pick."""

import re

import numpy as np
import pandas as pd
import pytest
from scipy import stats
from small import SMALL, TINY

import fedsemi
from fedsemi.report.choice import picks
from fedsemi.report.comparison import Spread, configurations, sweep_entries
from fedsemi.report.seed_plots import _pooled
from fedsemi.report.write import write_run_report

SWEEP = TINY | {
    "privacy.target_epsilon": 2,
    "audit": {"rounds": [1, 3], "trials": 200, "pairs": 40, "reference_size": 10},
    "sweep": {"privacy.mechanism": ["local", "central", "distributed"], "seed": [0, 1]},
}


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("fedsemi.runner.audit.write_run_report", lambda result: None)
        found = fedsemi.run(SMALL, tmp_path_factory.mktemp("sweep"), overrides=SWEEP)
    write_run_report(found.cells[0].result)
    return found


def test_the_frames_are_the_tables(sweep):
    result = fedsemi.load(sweep.folder).cells[0].result
    for outcome, name in ((sweep, "summary.csv"), (result, "rounds.csv")):
        pd.testing.assert_frame_equal(outcome.to_frame(), pd.read_csv(outcome.folder / name))
    frame = result.to_frame()
    assert frame.epsilon_lower.tolist() == [row.epsilon_lower for row in result.rows]
    assert (frame.auc_low[0], frame.auc_high[0]) == result.rows[0].auc_interval
    assert frame["tpr_at_fpr_0.01_high"][0] == result.rows[0].tpr_intervals["0.01"][1]
    assert frame[frame.attack == "aimed"].auc_low.isna().all()


def test_every_plot_is_a_pdf_too_with_its_fonts_and_no_date(sweep):
    plots = list(sweep.folder.glob("**/plots/*.svg"))
    assert {"roc", "auc-round-client", "auc-by-round-round-client"} <= {plot.stem for plot in plots}
    for content in (plot.with_suffix(".pdf").read_bytes() for plot in plots):
        assert content.startswith(b"%PDF") and b"/FontFile2" in content
        assert b"/Type3" not in content and b"CreationDate" not in content


def test_a_band_over_seeds_is_students_interval():
    values = [0.70, 0.72, 0.77]
    expected = stats.t.interval(0.9, 2, np.mean(values), stats.sem(values))
    assert _pooled([Spread(value, 0, 1) for value in values], 0.9) == pytest.approx((0.73, *expected))


def test_the_page_names_its_setting_and_bands_and_ends_with_the_pick(sweep):
    page = (sweep.folder / "report.html").read_text()
    assert "Data: synthetic. Model: softmax." in page and "Target ε for the whole run: 2." in page
    assert "95% confidence interval for their mean" in page
    assert re.findall("<h2>(.*?)</h2>", page)[-1] == "Which configuration to pick"
    assert re.search(r"Pick configuration 2 \(privacy.mechanism = central\).*% of its ε is certified", page)
    assert "If cohorts are not secret, pick configuration 3" in page


def test_neither_a_refuted_configuration_nor_another_budget_is_picked(sweep):
    def picked(**changes):
        cells = [
            cell.model_copy(update={"result": cell.result.model_copy(update=changes)})
            if cell.settings["privacy.mechanism"] == "central"
            else cell
            for cell in sweep.cells
        ]
        (chosen,) = picks(configurations(sweep_entries(sweep.model_copy(update={"cells": cells})))).values()
        return [pick.best.number for pick in chosen]

    training = sweep.cells[2].result.training
    assert picked() == [2, 3] and picked(verdict="refuted") == [3]
    assert picked(training=training.model_copy(update={"epsilon": 3.0})) == [3]
