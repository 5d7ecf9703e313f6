"""The plots of one run."""

from collections.abc import Callable

import numpy as np
from matplotlib.artist import Artist
from matplotlib.ticker import MaxNLocator

from fedsemi.report import wording
from fedsemi.report.canvas import CLAIM, COLOURS, GREY, INK, Canvas, Plot, house_style, tick_decades
from fedsemi.report.evidence import Evidence, Histogram, rows_by_attack, strongest
from fedsemi.results.result import Result, Row

_MOST_MARKERS = 40
# A claim or a prediction this many times above all that was measured would flatten the rest.
_OFF_SCALE = 5
_PREDICTED = "predicted reading for semi"


def run_plots(result: Result, evidence: Evidence) -> list[Plot]:
    attacks = rows_by_attack(result)
    colours = {attack: COLOURS[place % len(COLOURS)] for place, attack in enumerate(attacks)}
    by_round = len({*(result.predicted_by_round or ()), *(row.round for row in result.rows)}) > 1
    with house_style():
        plots = [_leakage(result, colours)] if by_round else []
        if evidence.histogram:
            plots += [_roc(result, evidence, colours), _scores(strongest(result.rows), evidence.histogram)]
        plots.append(_attacks(result, [strongest(rows) for rows in attacks.values()], colours))
    return plots


def _leakage(result: Result, colours: dict[str, str]) -> Plot:
    attacks, best = rows_by_attack(result), strongest(result.rows)
    accuracy = {row.round: row.accuracy for row in result.rows if row.round and row.accuracy is not None}
    predicted = result.predicted_by_round or {
        row.round: row.epsilon_predicted for row in result.rows if row.round and row.epsilon_predicted is not None
    }
    canvas = Canvas((1.85, 0.7) if len(accuracy) > 1 else (2.6,))
    panel, marker = canvas.panels[0], "o" if len(attacks[best.attack]) <= _MOST_MARKERS else ""
    for attack, rows in attacks.items():
        points = np.array([(row.round, row.epsilon_lower) for row in rows]).T
        canvas.explain(f"{attack}: audited ε", panel.plot(*points, color=colours[attack], marker=marker, ms=3.5))
    points = np.array([(row.round, row.epsilon_gaussian or 0) for row in attacks[best.attack]]).T
    reading = panel.plot(*points, "--", color=colours[best.attack], marker=marker, ms=3.5, mfc="white", lw=1)
    canvas.explain(wording.GAUSSIAN_LABEL, reading)
    if predicted:
        canvas.explain(_PREDICTED, panel.plot(list(predicted), list(predicted.values()), ":", color=INK))
    top = _epsilon_limit(result, [*points[1], *(row.epsilon_lower for row in result.rows)], list(predicted.values()))
    _claim_line(canvas, result, top, panel.axhline)
    panel.set(ylim=(-0.02 * top, top), ylabel="ε")
    if len(accuracy) > 1:
        lower = canvas.panels[1]
        lower.plot(list(accuracy), list(accuracy.values()), color=GREY, marker=marker, ms=3)
        lower.set(ylabel="accuracy", xlim=panel.get_xlim())
        lower.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        panel.tick_params(labelbottom=False)
    for each in canvas.panels:
        each.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    canvas.panels[-1].set_xlabel("round in which the canary is inserted")
    caption = f"Each bound holds by itself. The Gaussian reading is that of {best.attack}."
    if predicted:
        caption += " The prediction is of a Gaussian reading too, from the canary's Mahalanobis distance alone."
    if result.predicted_by_round:
        caption += " The trials were spent on the round where it is highest."
    return canvas.finish("leakage", "Leakage by round", caption)


def _attacks(result: Result, rows: list[Row], colours: dict[str, str]) -> Plot:
    rows = sorted(rows, key=lambda row: row.epsilon_lower)
    canvas = Canvas((0.5 + 0.21 * len(rows),), left=0.3 + 0.07 * max(len(row.attack) for row in rows))
    panel, places = canvas.panels[0], range(len(rows))
    bars = panel.barh(places, [row.epsilon_lower for row in rows], 0.55, color=[colours[row.attack] for row in rows])
    canvas.explain("audited ε", bars[::-1])
    readings, ceilings = [row.epsilon_gaussian for row in rows], [row.epsilon_ceiling for row in rows]
    canvas.explain(wording.GAUSSIAN_LABEL, panel.plot(readings, places, "o", color=INK, mfc="white", clip_on=False))
    canvas.explain("ceiling", panel.plot(ceilings, places, "|", color=GREY, ms=12, mew=1.6))
    top = _epsilon_limit(result, [value or 0 for value in (*readings, *ceilings, rows[-1].epsilon_lower)], [])
    _claim_line(canvas, result, top, panel.axvline)
    panel.set(xlim=(0, top), ylim=(-0.8, len(rows) - 0.2), xlabel="ε")
    panel.set_yticks(places, [row.attack for row in rows])
    panel.grid(False, axis="y")
    caption = "Each attack at its strongest round, uncorrected for that choice. " * (len(result.rows) > len(rows))
    title = (
        "Attacks compared" if len(rows) > 1 else "The bound beside the claim" if result.claim.epsilon else "The bound"
    )
    return canvas.finish("attacks", title, f"{caption}A bar is what the attack certifies. The true ε may be higher.")


def _roc(result: Result, evidence: Evidence, colours: dict[str, str]) -> Plot:
    canvas, best = Canvas(), strongest(result.rows)
    panel, low = canvas.panels[0], min(fprs[0] for fprs, _ in evidence.rocs.values())
    panel.set(xscale="log", yscale="log", xlim=(low, 1), ylim=(low, 1.15))
    for attack, (fprs, tprs) in evidence.rocs.items():
        canvas.explain(attack, panel.plot(fprs, np.maximum(tprs, low / 2), color=colours[attack]))
    caption = "" if best.round is None else f"Round {best.round}. "
    caption += "The left end rests on a few scores, and is noisy."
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
    in_sight = _OFF_SCALE * max(*measured, *(row.epsilon_ceiling or row.epsilon_lower for row in result.rows))
    shown = [value for value in (*expected, result.claim.epsilon or 0) if value <= in_sight]
    return 1.08 * max(measured + shown) or 1.0


def _claim_line(canvas: Canvas, result: Result, top: float, draw: Callable[..., Artist]) -> None:
    if (epsilon := result.claim.epsilon) is not None:
        where = "off the scale" if epsilon > top else wording.scope(result.claim)
        line = draw(min(epsilon, 2 * top), color=CLAIM, linestyle="--")
        canvas.explain(f"claimed {wording.number(epsilon)}, {where}", [line])
