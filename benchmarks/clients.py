"""Predicted against audited leakage of 50 label-skewed clients of digits, and what predicting costs."""

import time
from tempfile import TemporaryDirectory

from common import print_table
from scipy.stats import spearmanr

import fedsemi
import fedsemi.runner.audit

SCENARIO = {
    "data": {"source": "digits", "clients": 50, "alpha": 0.5},
    "training": {"rounds": 10, "batch_size": 20},
    "audit": {"trials": 20_000},
    "compute": {"workers": 0},
}
FIGURES = ["auc", "epsilon_gaussian", "epsilon_lower"]


def timed(folder: str, overrides: dict):
    began = time.process_time()
    return fedsemi.run(SCENARIO, folder, overrides=overrides), time.process_time() - began


if __name__ == "__main__":
    # Drawing 50 reports would take longer than the audits.
    fedsemi.runner.audit.write_run_report = lambda result: None
    with TemporaryDirectory() as folder:
        audited = timed(f"{folder}/each", {"sweep": {"canary.client": list(range(50))}})[0].to_frame()
        _, one = timed(f"{folder}/one", {"canary.client": 0})
        result, everyone = timed(f"{folder}/all", {"canary.client": "all"})
        predicted = result.client_table().epsilon_predicted[:, 0]
    print_table(FIGURES, [[spearmanr(predicted, audited[name]).statistic for name in FIGURES]])
    print(f"\nPredicted ε from {predicted.min():.2f} to {predicted.max():.2f}.")
    print(f"Auditing one takes {one:.2f} s; predicting all and auditing one, {everyone:.2f} s.")
