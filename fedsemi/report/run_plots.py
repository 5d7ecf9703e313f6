"""The plots of one run's rounds, and of its canary."""

from collections.abc import Callable

import numpy as np
from matplotlib.artist import Artist
from matplotlib.ticker import MaxNLocator

from fedsemi.core.grouping import grouped
from fedsemi.report import wording
from fedsemi.report.canvas import CLAIM, COLOURS, GREY, INK, Canvas, Plot, house_style, tick_decades
from fedsemi.report.evidence import Evidence, Histogram
from fedsemi.report.numbers import number, percent
from fedsemi.report.questions import this_canary, worst_case
from fedsemi.results.result import AIMED, Result, Row

_MOST_MARKERS = 40
# A claim or a prediction this many times above all that was measured would flatten the rest.
_OFF_SCALE = 5
_PREDICTED = "predicted reading for semi"


def round_plots(result: Result) -> list[Plot]:
    if len({*(result.predicted_by_round or ()), *(row.round for row in result.rows)}) == 1:
        return []
    with house_style():
        return [_leakage(result, _colours(result))]


def canary_plots(result: Result, evidence: Evidence) -> list[Plot]:
    if not (question := this_canary(result)):
        return []
    plots, colours = [], _colours(result)
    with house_style():
        if evidence.histogram:
            plots += [
                _roc(question.best, evidence, colours, result.confidence),
                _scores(question.best, evidence.histogram),
            ]
        # A lone bar adds nothing to an aimed row, and below a refuted claim it would read as a pass.
        if len(question.by_attack) > 1 or not (worst_case(result) or wording.is_refuted_by_curve(result)):
            plots.append(_attacks(result, question.best_of_each, colours))
    return plots


def _colours(result: Result) -> dict[str, str]:
    attacks = dict.fromkeys(row.attack for row in result.rows)
    return {attack: COLOURS[place % len(COLOURS)] for place, attack in enumerate(attacks)} | {AIMED: INK}


def _leakage(result: Result, colours: dict[str, str]) -> Plot:
    attacks, canary = grouped(result.rows, lambda row: row.attack), this_canary(result)
    measure = "accuracy" if result.training.perplexity is None else "perplexity"
    quality = {row.round: value for row in result.rows if row.round and (value := getattr(row, measure)) is not None}
    predicted = result.predicted_by_round or {
        row.round: row.epsilon_predicted for row in result.rows if row.round and row.epsilon_predicted is not None
    }
    canvas = Canvas((1.85, 0.7) if len(quality) > 1 else (2.6,))
    panel, marker = canvas.panels[0], "o" if max(map(len, attacks.values())) <= _MOST_MARKERS else ""
    for attack, rows in attacks.items():
        points = np.array([(row.round, row.epsilon_lower) for row in rows]).T
        whose = f"the worst {result.claim.unit}" if attack == AIMED else "this canary"
        canvas.explain(f"{attack}: {whose}", panel.plot(*points, color=colours[attack], marker=marker, ms=3.5))
    caption, readings = "Each point is a lower bound that holds by itself.", []
    if canary:
        rows = attacks[canary.best.attack]
        rounds, readings = [row.round or 0 for row in rows], [row.epsilon_gaussian or 0 for row in rows]
        line = panel.plot(
            rounds, readings, "--", color=colours[rows[0].attack], marker=marker, ms=3.5, mfc="white", lw=1
        )
        canvas.explain(wording.GAUSSIAN_LABEL, line)
        caption += f" The Gaussian reading is that of {canary.best.attack}."
    if predicted:
        canvas.explain(_PREDICTED, panel.plot(list(predicted), list(predicted.values()), ":", color=GREY))
    top = _epsilon_limit(result, [*readings, *(row.epsilon_lower for row in result.rows)], list(predicted.values()))
    _claim_line(canvas, result, top, panel.axhline)
    panel.set(ylim=(-0.02 * top, top), ylabel="ε")
    if len(quality) > 1:
        lower = canvas.panels[1]
        lower.plot(list(quality), list(quality.values()), color=GREY, marker=marker, ms=3)
        lower.set(ylabel=measure, xlim=panel.get_xlim())
        lower.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        panel.tick_params(labelbottom=False)
    for each in canvas.panels:
        each.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    canvas.panels[-1].set_xlabel("round in which the canary is inserted")
    if predicted:
        caption += " The prediction is of a Gaussian reading too, from the canary's Mahalanobis distance alone."
    if result.predicted_by_round:
        caption += " The trials were spent on the round where it is highest."
    return canvas.finish("leakage", "Leakage by round", caption + _no_pass(result))


def _attacks(result: Result, rows: list[Row], colours: dict[str, str]) -> Plot:
    rows = sorted(rows, key=lambda row: row.epsilon_lower)
    canvas = Canvas((0.5 + 0.21 * len(rows),), left=0.3 + 0.07 * max(len(row.attack) for row in rows))
    panel, places = canvas.panels[0], range(len(rows))
    bars = panel.barh(places, [row.epsilon_lower for row in rows], 0.55, color=[colours[row.attack] for row in rows])
    canvas.explain("certified ε", bars[::-1])
    readings, ceilings = [row.epsilon_gaussian or 0 for row in rows], [row.epsilon_ceiling or 0 for row in rows]
    canvas.explain(wording.GAUSSIAN_LABEL, panel.plot(readings, places, "o", color=INK, mfc="white", clip_on=False))
    canvas.explain("ceiling", panel.plot(ceilings, places, "|", color=GREY, ms=12, mew=1.6))
    top = _epsilon_limit(result, readings + ceilings, [])
    _claim_line(canvas, result, top, panel.axvline)
    panel.set(xlim=(0, top), ylim=(-0.8, len(rows) - 0.2), xlabel="ε")
    panel.set_yticks(places, [row.attack for row in rows])
    panel.grid(False, axis="y")
    several = len({row.round for row in result.rows if row.attack != AIMED}) > 1
    caption = "Each attack at its strongest round, uncorrected for that choice. " * several
    title = (
        "Attacks compared" if len(rows) > 1 else "The bound beside the claim" if result.claim.epsilon else "The bound"
    )
    caption += "A bar is what the attack certifies. The true ε may be higher."
    return canvas.finish("attacks", title, caption + _no_pass(result))


def _roc(best: Row, evidence: Evidence, colours: dict[str, str], confidence: float) -> Plot:
    canvas = Canvas()
    panel, low = canvas.panels[0], min(fprs[0] for fprs, _ in evidence.rocs.values())
    panel.set(xscale="log", yscale="log", xlim=(low, 1), ylim=(low, 1.15))
    for attack, (fprs, tprs) in evidence.rocs.items():
        canvas.explain(attack, panel.plot(fprs, np.maximum(tprs, low / 2), color=colours[attack]))
    caption = "" if best.round is None else f"Round {best.round}. "
    caption += "The left end rests on a few scores, and is noisy."
    if evidence.band is not None:
        fprs, *ends = evidence.band
        panel.fill_between(fprs, *np.maximum(ends, low / 2), color=colours[best.attack], alpha=0.2, lw=0)
        caption += (
            f" The band is the {percent(confidence)} confidence interval of {best.attack}, at each rate by itself."
        )
    if evidence.claimed_curve:
        fprs, tprs = evidence.claimed_curve
        canvas.explain("claimed limit", panel.plot(fprs[fprs > 0], tprs[fprs > 0], "--", color=CLAIM))
        caption += " If the claim holds, an attack passes its limit only by such chance, which the verdict allows for."
    canvas.explain("guessing", panel.plot([low, 1], [low, 1], ":", color=GREY))
    for axis in (panel.xaxis, panel.yaxis):
        tick_decades(axis, low, 1)
    panel.set(xlabel="false-positive rate", ylabel="true-positive rate")
    return canvas.finish("roc", "ROC against the claim" if evidence.claimed_curve else "ROC", caption)


def _scores(row: Row, histogram: Histogram) -> Plot:
    canvas = Canvas()
    panel, edges = canvas.panels[0], histogram.edges.repeat(2)
    for side, shares, colour in zip(("absent", "present"), histogram.shares, (GREY, COLOURS[0]), strict=True):
        outline = np.pad(100 * shares.repeat(2), 1)
        canvas.explain(f"canary {side}", panel.fill(edges, outline, facecolor=(colour, 0.3), edgecolor=colour))
    label = f"score − {histogram.offset!r}".replace("− -", "+ ") if histogram.offset else "score"
    if histogram.scale != 1:
        label += f", in units of {histogram.scale:g}"
    panel.set(xlabel=label, ylabel="% of scores", ylim=(0, None))
    caption = (
        f"Of {wording.row_title(row)}. The less the two overlap, the more the canary shows. "
        "The outermost bins also hold the scores beyond them."
    )
    return canvas.finish("scores", "Scores", caption)


def _epsilon_limit(result: Result, measured: list[float], expected: list[float]) -> float:
    in_sight = _OFF_SCALE * max(*measured, 0, *(row.epsilon_ceiling or 0 for row in result.rows if row.attack != AIMED))
    shown = [value for value in (*expected, result.claim.epsilon or 0) if value <= in_sight]
    return 1.08 * max(measured + shown) or 1.0


def _claim_line(canvas: Canvas, result: Result, top: float, draw: Callable[..., Artist]) -> None:
    if (epsilon := result.claim.epsilon) is not None:
        where = "off the scale" if epsilon > top else wording.scope(result.claim)
        line = draw(min(epsilon, 2 * top), color=CLAIM, linestyle="--")
        refuted = ", refuted" * (result.claim.covers in result.refutes)
        canvas.explain(f"claimed {number(epsilon)}, {where}{refuted}", [line])


def _no_pass(result: Result) -> str:
    return " A bound below the line does not clear the claim, which is refuted." * wording.is_refuted_by_curve(result)
