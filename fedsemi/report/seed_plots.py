"""AUC and TPR of a sweep or a comparison, with the uncertainty from the trials and from the seeds."""

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.ticker import MaxNLocator

from fedsemi.core.grouping import grouped
from fedsemi.report.canvas import COLOURS, INK, Canvas, Plot
from fedsemi.report.comparison import Configuration, Spread
from fedsemi.report.numbers import percent
from fedsemi.report.questions import strongest
from fedsemi.results.result import Row
from fedsemi.stats.intervals import mean_interval
from fedsemi.stats.roc import REPORTED_FPRS

_FPR = str(REPORTED_FPRS[-1])
# More bands than these cannot be told apart, nor more configurations side by side.
_MOST_BANDS, _MOST_CONFIGURATIONS = 8, 60


def _auc(row: Row) -> Spread | None:
    return Spread(row.auc, *row.auc_interval) if row.auc is not None and row.auc_interval else None


def _tpr(row: Row) -> Spread | None:
    rate, interval = (row.tpr_at_fpr or {}).get(_FPR), (row.tpr_intervals or {}).get(_FPR)
    return Spread(rate, *interval) if rate is not None and interval else None


_FIGURES: dict[str, Callable[[Row], Spread | None]] = {"AUC": _auc, f"TPR at {percent(float(_FPR))} FPR": _tpr}


class _Seeds(NamedTuple):
    configuration: Configuration
    rows: list[list[Row]]
    """For each seed, those of the attack that is plotted."""


def seed_plots(group: Sequence[Configuration], suffix: str) -> Iterator[Plot]:
    results = [entry.result for each in group for entry in each.entries if entry.result]
    attack = next((row.attack for result in results for row in result.rows if row.auc_interval), None)
    confidences = {result.confidence for result in results}
    found = []
    for each in group:
        rows = (
            [row for row in entry.result.rows if row.attack == attack and _auc(row)]
            for entry in each.entries
            if entry.result
        )
        if seeds := list(filter(None, rows)):
            found.append(_Seeds(each, seeds))
    if not found or len(confidences) > 1:
        return
    (confidence,) = confidences
    meaning = (
        f"Of {attack}. Over several seeds, a band is Student's {percent(confidence)} confidence interval for their "
        "mean, and covers the training's luck as well as the trials'. For one seed, it is that of the trials alone."
    )
    if len(found) <= _MOST_CONFIGURATIONS:
        yield _by_configuration(found, confidence, meaning, suffix)
    if len(found) <= _MOST_BANDS and all(len(rows) > 1 for one in found for rows in one.rows):
        yield _by_round(found, confidence, meaning, suffix)


def _pooled(seeds: list[Spread], confidence: float) -> Spread:
    if len(seeds) == 1:
        return seeds[0]
    means = np.array([seed.mean for seed in seeds])
    return Spread(float(means.mean()), *np.clip(mean_interval(means, 1 - confidence), 0, 1))


def _canvas(across: str) -> Canvas:
    canvas = Canvas((1.25, 1.25))
    canvas.panels[1].sharex(canvas.panels[0])
    for panel, label in zip(canvas.panels, _FIGURES, strict=True):
        panel.set_ylabel(label)
        panel.xaxis.set_major_locator(MaxNLocator(12, integer=True, min_n_ticks=1))
    canvas.panels[0].tick_params(labelbottom=False)
    canvas.panels[1].set_xlabel(across)
    return canvas


def _by_configuration(found: list[_Seeds], confidence: float, meaning: str, suffix: str) -> Plot:
    canvas = _canvas("configuration")
    for panel, figure in zip(canvas.panels, _FIGURES.values(), strict=True):
        dots, bands = [], []
        for configuration, rows in found:
            if seeds := list(filter(None, (figure(strongest(own)) for own in rows))):
                places = configuration.number + np.linspace(-0.3, 0.3, len(seeds) + 2)[1:-1]
                dots += [(place, *seed) for place, seed in zip(places, seeds, strict=True)]
                bands.append((configuration.number, *_pooled(seeds, confidence)))
        if dots:
            (at, mean, low, high), (places, _, bottoms, tops) = np.array(dots).T, np.array(bands).T
            band = panel.vlines(places, bottoms, tops, color=COLOURS[0], alpha=0.3, lw=min(120 / len(found), 24))
            canvas.explain(
                f"{percent(confidence)} interval of the mean",
                panel.fill([], [], color=COLOURS[0], alpha=band.get_alpha(), lw=0),
            )
            panel.vlines(at, low, high, color=INK, lw=0.8)
            canvas.explain("one seed, with its trials' interval", panel.plot(at, mean, "o", color=INK, ms=2.5))
    canvas.panels[0].set_xlim(found[0].configuration.number - 0.6, found[-1].configuration.number + 0.6)
    several = any(len(rows) > 1 for one in found for rows in one.rows)
    caption = meaning + " Each seed is at its strongest round, uncorrected for that choice." * several
    return canvas.finish(f"auc-{suffix}", "AUC and TPR, with confidence intervals", caption)


def _by_round(found: list[_Seeds], confidence: float, meaning: str, suffix: str) -> Plot:
    canvas = _canvas("round in which the canary is inserted")
    for panel, figure in zip(canvas.panels, _FIGURES.values(), strict=True):
        for (configuration, rows), colour in zip(found, COLOURS, strict=False):
            by_round = grouped((row for own in rows for row in own if figure(row)), lambda row: row.round or 0)
            points = [
                (at, *_pooled(list(filter(None, map(figure, by_round[at]))), confidence)) for at in sorted(by_round)
            ]
            rounds, mean, low, high = np.array(points).reshape(-1, 4).T
            panel.fill_between(rounds, low, high, color=colour, alpha=0.2, lw=0)
            canvas.explain(f"configuration {configuration.number}", panel.plot(rounds, mean, color=colour))
    return canvas.finish(f"auc-by-round-{suffix}", "AUC and TPR by round", f"{meaning} Each round's holds by itself.")
