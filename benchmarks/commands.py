"""Whole commands on one core, through the API and the command line, each against its floor or peer.

A command's floor is that of its API call, plus a process that only imports the libraries that it needs.
"""

import io
import itertools
import time
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import torch
from common import best_times, command, floors, print_table, python
from matplotlib.figure import Figure
from paths import BASE, FEATURES, ROUNDS, ROWS
from scipy import stats
from sklearn.metrics import roc_curve

import fedsemi
from fedsemi.report.write import rebuild_report

MOCKS, COVARIANCE_RECORDS, RANKED_RECORDS = 300, 408, 613
_turns = itertools.count()


def row(name: str, call, words, floor: float, libraries: str) -> list:
    """`call` and `words` are given a number that they have not had before, for naming a folder."""
    api = min(_wall(lambda: call(next(_turns))) for _ in range(2))
    cli = min(command(*words(next(_turns)))[0] for _ in range(2))
    imports = min(python("-c", f"import {libraries}")[0] for _ in range(2))
    return [name, api, api / floor, cli, cli / (floor + imports)]


def _wall(call) -> float:
    began = time.perf_counter()
    call()
    return time.perf_counter() - began


def usual_bound(members, scores) -> float:
    """As audits usually do it: scikit-learn's ROC, and SciPy's Clopper–Pearson limits at each of its corners."""
    fpr, tpr, _ = roc_curve(members, scores)
    count = len(scores) // 2
    alarms, misses = (stats.beta.ppf(0.975, rate * count + 1, (1 - rate) * count) for rate in (fpr, 1 - tpr))
    return float(np.nanmax((1 - 1e-5 - misses) / alarms))


def bound_row(folder: Path, count: int) -> list:
    scores, members = np.random.default_rng(0).normal([[0], [1]], size=(2, count)), np.repeat([0, 1], count)
    table = folder / f"{count}.csv"
    np.savetxt(table, np.c_[members, scores.ravel()], ["%d", "%.8g"], ",", header="member,score", comments="")
    return row(
        f"`bound`, {count:,} scores a side",
        lambda _: fedsemi.epsilon_lower_bound(*scores, delta=1e-5),
        lambda _: ["bound", table, "--delta", 1e-5],
        best_times({"": lambda: usual_bound(members, scores.ravel())}, 2)[""],
        "pandas, scipy.stats, sklearn.metrics",
    )


def three_plots() -> None:
    for _ in range(3):
        figure = Figure()
        figure.add_subplot().plot(range(100))
        figure.savefig(io.StringIO(), format="svg")


def _spectra(rank: int) -> float:
    """One eigendecomposition for each round."""
    gram = torch.randn(rank, 2 * rank).cov()
    return ROUNDS * best_times({"": lambda: torch.linalg.eigh(gram)})[""]


def run_rows(folder: Path, size: str, features: int, canaries: int):
    (draw, operation), parameters = floors(), 10 * (features + 1)
    settings = BASE | {"data.features": features, "audit.game": "one-run", "audit.canaries": canaries}
    settings |= {"audit.reference_size": MOCKS}
    words = ["run", "quickstart", *(f"--set={key}={value}" for key, value in settings.items())]
    plots = best_times({"": three_plots})[""]
    # In each round: training the mock clients, their covariance, and each canary's projection on it.
    operations = parameters * MOCKS * (ROUNDS * (4 * ROWS + 4 * MOCKS) + 2 * canaries)
    yield row(
        f"`run`, `one-run`, {size}",
        lambda turn: fedsemi.run("quickstart", folder / str(turn), overrides=settings),
        lambda turn: [*words, "--out", folder / str(turn)],
        (2 * canaries * parameters + BASE["data.rows"] * features) * draw
        + operations * operation
        + _spectra(MOCKS)
        + plots,
        "torch, flwr, dp_accounting, matplotlib.figure",
    )
    out = fedsemi.run("quickstart", folder / size, overrides=settings).folder
    yield row(
        f"`report`, {size}",
        lambda _: rebuild_report([out], None),
        lambda _: ["report", out],
        plots,
        "matplotlib.figure",
    )
    operations = ROUNDS * parameters * COVARIANCE_RECORDS * (4 * COVARIANCE_RECORDS + 2 * RANKED_RECORDS)
    yield row(
        f"`trace`, {size}",
        lambda _: fedsemi.trace(out, out / "scenario.toml", 0),
        lambda _: ["trace", out, "--scenario", out / "scenario.toml", "--target", 0],
        BASE["data.rows"] * features * draw + operations * operation + _spectra(COVARIANCE_RECORDS),
        "torch",
    )


def quickstart_row(folder: Path) -> list:
    """Its floor is the import of its libraries alone. The two take turns."""
    libraries = (
        "import torch, flwr, dp_accounting, pydantic, typer, rich.progress, jinja2, safetensors, fontTools.subset"
    )
    libraries += ", matplotlib.backends.backend_pdf, matplotlib.backends.backend_svg"
    turns = [
        (command("run", "quickstart", "--out", folder / f"quickstart-{turn}")[0], python("-c", libraries)[0])
        for turn in range(3)
    ]
    seconds, imports = map(min, zip(*turns, strict=True))
    return ["`run quickstart`", "–", "–", seconds, seconds / imports]


def rows(folder: Path):
    yield quickstart_row(folder)
    seconds, imports = (
        min(python(*words)[0] for _ in range(5)) for words in (["-m", "fedsemi", "--help"], ["-c", "import typer"])
    )
    yield ["`--help`", "–", "–", seconds, seconds / imports]
    yield from (bound_row(folder, count) for count in (1000, 1_000_000))
    for case in zip(("small", "large"), FEATURES, (1000, 4000), strict=True):
        yield from run_rows(folder, *case)


if __name__ == "__main__":
    torch.set_num_threads(1)
    with TemporaryDirectory() as scratch:
        print_table(["Path", "API (s)", "× floor", "Command (s)", "× floor"], rows(Path(scratch)))
