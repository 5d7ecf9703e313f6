"""The plots of an aimed audit: one round's certified curve, and the ε of the rounds so far."""

import math

import numpy as np
from matplotlib.ticker import MaxNLocator

from fedsemi.report import wording
from fedsemi.report.canvas import CLAIM, GREY, INK, Canvas, Plot, house_style, tick_decades
from fedsemi.report.lead import Lead
from fedsemi.report.questions import worst_case
from fedsemi.report.violation import allowed_at, with_corners
from fedsemi.results.result import AIMED, Result, Row
from fedsemi.stats import Floats

# The claimed curve is stored from this rate up.
_LEAST_FPR, _POINTS = 1e-9, 120
# Above this ratio of certified to allowed power, a plain axis would hide the line at 1.
_LOG_FROM_RATIO = 10


def aimed_plots(lead: Lead) -> list[Plot]:
    result, violation = lead.result, lead.violation
    if not (question := worst_case(result)):
        return []
    row, plots = violation.row if violation and violation.row.attack == AIMED else question.best, []
    with house_style():
        if certified := result.certified_curve(row):
            plots.append(_curve(result, row, certified))
        if result.training.composed_steps and (by_round := result.epsilon_by_round()):
            rounds, lower, claimed = by_round
            plots.append(_whole_run(result, rounds.astype(float), lower, claimed))
    return plots


def _curve(result: Result, row: Row, certified: tuple[Floats, Floats]) -> Plot:
    claimed = result.claimed_curve()
    canvas = Canvas((1.7, 0.75) if claimed else (2.6,))
    fprs = with_corners(np.geomspace(_LEAST_FPR, 1, _POINTS), certified)
    panel, tprs, low = canvas.panels[0], np.interp(fprs, *certified), fprs[0]
    panel.set(xscale="log", yscale="log", xlim=(low, 1), ylim=(low, 2), ylabel="true-positive rate")
    canvas.explain("certified", panel.plot(fprs, tprs, color=INK))
    caption = f"Round {row.round}. At the stated confidence, an attack reaches at least the black curve."
    if claimed:
        allowed, lower = allowed_at(fprs, claimed), canvas.panels[1]
        canvas.explain("claimed limit", panel.plot(fprs, allowed, "--", color=CLAIM))
        # On so many decades, a violation of a few percent does not show.
        ratio = tprs / allowed
        lower.plot(fprs, ratio, color=INK)
        lower.axhline(1, color=CLAIM, linestyle="--")
        lower.fill_between(fprs, 1, np.maximum(ratio, 1), color=CLAIM, alpha=0.25, lw=0)
        lower.set(xscale="log", xlim=(low, 1), ylabel="÷ limit")
        if ratio.max() > _LOG_FROM_RATIO:
            top = 10.0 ** math.floor(math.log10(ratio.max()))
            lower.set(yscale="log", ylim=(0.5, 2 * ratio.max()))
            lower.minorticks_off()
            lower.set_yticks([1, top], ["1", f"{top:g}"])
        else:
            lower.set_ylim(0, 1.25 * ratio.max(initial=1))
            lower.yaxis.set_major_locator(MaxNLocator(3, steps=[1, 2, 5, 10]))
        panel.tick_params(labelbottom=False)
        caption += " Below, it is divided by the claimed limit: near 1 the claim is tight, and above 1 it is exceeded."
        if ratio[:-1].max() > 1 and "round" not in result.refutes:
            caption += " This excess may be chance: a refutation needs more."
    canvas.explain("guessing", panel.plot([low, 1], [low, 1], ":", color=GREY))
    for axis in (panel.yaxis, *(each.xaxis for each in canvas.panels)):
        tick_decades(axis, low, 1)
    canvas.panels[-1].set_xlabel("false-positive rate")
    return canvas.finish("certified", f"The certified curve{' against the claim' * bool(claimed)}", caption)


def _whole_run(result: Result, rounds: Floats, certified: Floats, claimed: Floats) -> Plot:
    canvas, known = Canvas(), np.isfinite(claimed)
    panel = canvas.panels[0]
    canvas.explain("certified, at least", panel.plot(rounds, certified, color=INK, marker="o", ms=3.5))
    if known.any():
        label = "claimed" + ", refuted" * ("run" in result.refutes)
        canvas.explain(label, panel.plot(rounds[known], claimed[known], "--", color=CLAIM, marker="o", ms=3.5))
    panel.set(xlabel="rounds so far", ylabel="ε", ylim=(0, 1.08 * max(*certified, *claimed[known], 0) or 1))
    panel.xaxis.set_major_locator(MaxNLocator(6, integer=True, steps=[1, 2, 5, 10], min_n_ticks=1))
    caption = f"For a run that ends at each round. {wording.COMPOSED_CAVEAT}"
    return canvas.finish("whole-run", "ε as rounds add up", caption)
