"""Predicted against audited leakage of 50 label-skewed clients, and what predicting costs."""

import time
from tempfile import TemporaryDirectory

from common import print_table
from scipy.stats import spearmanr

import fedsemi
import fedsemi.runner.audit

SETTINGS = {"audit.rounds": [10], "audit.trials": 4_000, "audit.reference_size": 100, "compute.workers": 0}
FIGURES = ["auc", "epsilon_gaussian", "epsilon_lower"]


def timed(overrides: dict):
    with TemporaryDirectory() as folder:
        began = time.process_time()
        result = fedsemi.run("leakage/clients", folder, overrides=SETTINGS | overrides)
        return result, time.process_time() - began, getattr(result, "client_table", lambda: None)()


if __name__ == "__main__":
    # Drawing 50 reports would take longer than the audits.
    fedsemi.runner.audit.write_run_report = lambda result: None
    audited = timed({"sweep": {"canary.client": list(range(50))}})[0].to_frame()
    (_, one, _), (_, everyone, table) = timed({"canary.client": 0}), timed({})
    predicted = table.epsilon_predicted[:, 0]
    print_table(FIGURES, [[spearmanr(predicted, audited[name]).statistic for name in FIGURES]])
    print(f"\nPredicted ε from {predicted.min():.2f} to {predicted.max():.2f}.")
    print(f"Auditing one takes {one:.1f} s; predicting all and auditing one, {everyone:.1f} s.")
