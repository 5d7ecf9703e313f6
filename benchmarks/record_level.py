"""A record-level audit of a CNN on Fashion-MNIST, beside the app's own steps and its one run. Run it on one core."""

import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np
from common import print_table

import fedsemi
from fedsemi.apps.dpsgd.subject import RecordSubject
from fedsemi.core.threads import work_on_one_thread
from fedsemi.data.settings import Data
from fedsemi.data.sources import load_dataset
from fedsemi.runner.audit import _Audit

APP = Path(__file__).with_name("opacus_cnn")
STEPS = 3000


def own_seconds(data: Path) -> tuple[float, float]:
    """Of one step, and of one run."""
    sys.path.insert(0, str(APP))
    import fashion_cnn

    fashion_cnn.trained(fashion_cnn.network(), data, 0, [])
    began, steps = time.perf_counter(), []
    for partition in range(fashion_cnn.CLIENTS):
        history = []
        for _ in range(fashion_cnn.ROUNDS):
            steps.append(fashion_cnn.trained(fashion_cnn.network(), data, partition, history))
    return float(np.mean(steps)), time.perf_counter() - began


def audit_seconds(data: Path, out: Path) -> tuple[float, fedsemi.Result]:
    """All that follows the app's real run, but for drawing the report."""
    marks, train, run = [], RecordSubject.train, _Audit.run

    def marked(function):
        return lambda *arguments: (function(*arguments), marks.append(time.perf_counter()))[0]

    with patch.object(RecordSubject, "train", marked(train)), patch.object(_Audit, "run", marked(run)):
        result = fedsemi.run(APP, out, overrides={"flower.run_config": {"data": str(data)}})
    return marks[1] - marks[0], result


if __name__ == "__main__":
    work_on_one_thread()
    with TemporaryDirectory() as folder:
        dataset, data = load_dataset(Data(source="fashion-mnist"), Path(), 0), Path(folder, "fashion.npz")
        np.savez(data, images=dataset.features[:6000], labels=dataset.labels[:6000])
        step, run = own_seconds(data)
        audit, result = audit_seconds(data, Path(folder, "out"))
    allowed = STEPS * step + run
    print_table(
        ["", "seconds"], [["One step", step], ["One run", run], [f"{STEPS} steps and a run", allowed], ["Audit", audit]]
    )
    print(f"{audit / allowed:.2f} of that time; ε ≥ {result.epsilon_lower:.2f} of {result.claim.epsilon:.2f}")
    print([(row.attack, row.trials) for row in result.rows])
