"""The plots of a sweep or a comparison. Each holds one privacy unit, and either whole-run or one-round figures."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from fedsemi.core.grouping import grouped
from fedsemi.report import wording
from fedsemi.report.canvas import CLAIM, COLOURS, GREY, INK, Canvas, Plot, house_style, tick_decades
from fedsemi.report.comparison import Configuration, Point, pareto_front, points_of
from fedsemi.report.seed_plots import seed_plots

_MARKERS = "osD^vP<X"
_MOST_NUMBERED = 40
_LOG_FROM_RATIO = 20
_EPSILONS = {"claim_epsilon": "claimed", "training_epsilon": "accountant"}
_RANGES = " A bar runs from the lowest seed to the highest."
# The ε axis shows these already.
_STRENGTH_KEYS = ("privacy.noise_multiplier", "privacy.target_epsilon", "privacy.epsilon")


@dataclass(frozen=True)
class Section:
    title: str
    plots: list[Plot]
    tabulated: list[Configuration]

    @property
    def varying_keys(self) -> list[str]:
        first = self.tabulated[0].settings
        return [key for key in first if any(each.settings[key] != first[key] for each in self.tabulated)]


class ComparisonPlots:
    def __init__(self, configurations: Sequence[Configuration]) -> None:
        self.fronts: dict[Configuration, list[str]] = {each: [] for each in configurations}
        """The kinds of ε by which each configuration is on the Pareto front."""
        self._series_key = _series_key(configurations)
        self._series = list(dict.fromkeys(map(self._series_of, configurations)))
        with house_style():
            self.sections = list(self._sections(configurations))

    def _sections(self, configurations: Sequence[Configuration]) -> Iterator[Section]:
        for unit, of_unit in grouped(configurations, lambda each: each.claim.unit).items():
            for covers, group in grouped(of_unit, lambda each: each.claim.covers).items():
                scope, suffix = f"{wording.scope(group[0].claim)}, {unit} level", f"{covers}-{unit}"
                audited = _audited_figure(group)
                plots = [
                    *self._trade_offs(group, "claim_epsilon", scope, suffix),
                    *self._trade_offs(group, audited, scope, suffix),
                    *self._gap(group, audited, scope, suffix),
                    *seed_plots(group, suffix),
                ]
                yield Section(f"Audits of {scope}", plots, group)
            # Where every claim covers the run, it is the accountant's ε and has been drawn.
            if any(
                each.spread("training_epsilon") != each.spread("claim_epsilon") or each.claim.covers == "round"
                for each in of_unit
            ):
                scope = f"the whole run, {unit} level"
                if plots := list(self._trade_offs(of_unit, "training_epsilon", scope, f"run-{unit}")):
                    yield Section(f"The accountant's ε for {scope}", plots, [])

    def _trade_offs(self, group: list[Configuration], epsilon: str, scope: str, suffix: str) -> Iterator[Plot]:
        kind = _EPSILONS.get(epsilon, "audited")
        label = "the accountant's ε" if kind == "accountant" else f"{kind} ε"
        for utility, alike in grouped(group, lambda each: each.utility).items():
            found = points_of(alike, epsilon, utility) if utility else []
            # A bound at the cap of the arithmetic would squash the rest.
            points = [point for point in found if kind != "audited" or point.x.mean < wording.NEAR_CAP]
            if not utility or not points:
                continue
            canvas, front = Canvas(), pareto_front([each for each in points if not each.configuration.refuted], utility)
            panel = canvas.panels[0]
            for point in front:
                self.fronts[point.configuration].append(kind)
            self._scatter(canvas, points, may_be_logarithmic=kind != "audited")
            corners = np.array([(point.x.mean, point.y.mean) for point in front]).reshape(-1, 2).T
            ring: dict[str, Any] = {"marker": "o", "ms": 11, "mfc": "none", "mew": 0.8}
            canvas.explain(
                "Pareto front", panel.plot(*corners, color=GREY, lw=1, drawstyle="steps-post", zorder=1.8, **ring)
            )
            unclaimed = [spread.mean for each in alike if not each.spread(epsilon) and (spread := each.spread(utility))]
            if unclaimed:
                level = max(unclaimed) if utility == "accuracy" else min(unclaimed)
                canvas.explain("best with no claim", [panel.axhline(level, color=INK, linestyle=":", lw=1)])
            panel.set(xlabel=f"{label} for {scope}", ylabel=f"test {utility}")
            caption = f"On the Pareto front, no other configuration has a better {utility} without a higher ε."
            if kind == "audited":
                caption = f"{_whose(epsilon, group)} A point can lie to the left because the attack on it is weak."
                caption += " Bounds at the cap of the arithmetic are left out." * (len(points) < len(found))
            caption += _RANGES * any(len(point.configuration.entries) > 1 for point in points)
            caption += " A refuted configuration is never on the front." * any(
                point.configuration.refuted for point in points
            )
            yield canvas.finish(f"{utility}-{kind}-{suffix}", f"Test {utility} against {label}", caption)

    def _gap(self, group: list[Configuration], audited: str, scope: str, suffix: str) -> Iterator[Plot]:
        if not (points := points_of(group, "claim_epsilon", audited)):
            return
        canvas = Canvas()
        panel, top = canvas.panels[0], 1.25 * max(point.y.high for point in points) or 1.0
        self._scatter(canvas, points, may_be_logarithmic=True)
        if panel.get_xscale() == "linear":
            panel.set_xlim(0, None)
        left, right = panel.get_xlim()
        diagonal = np.linspace(left, max(min(right, top), left), 50)
        canvas.explain("audited = claimed", panel.plot(diagonal, diagonal, "--", color=CLAIM))
        panel.set(xlim=(left, right), ylim=(-0.03 * top, top), xlabel=f"claimed ε for {scope}", ylabel="audited ε")
        caption = f"{_whose(audited, group)} Above the line it exceeds its claim."
        caption += " A point below the line can be refuted too, by its curve or its whole run."
        caption += _RANGES * any(len(point.configuration.entries) > 1 for point in points)
        yield canvas.finish(f"gap-{suffix}", "Audited against claimed ε", caption)

    def _scatter(self, canvas: Canvas, points: list[Point], may_be_logarithmic: bool) -> None:
        panel = canvas.panels[0]
        panel.margins(0.09)
        for series, alike in grouped(points, lambda point: self._series_of(point.configuration)).items():
            place = self._series.index(series)
            across, up = np.array([point.x for point in alike]), np.array([point.y for point in alike])
            # One broken line draws every range; error bars would be an artist each.
            xs, ys = (
                np.pad(values[:, columns], ((0, 0), (0, 1)), constant_values=np.nan).ravel()
                for values, columns in ((across, [1, 2, 0, 0, 0]), (up, [0, 0, 0, 1, 2]))
            )
            panel.plot(xs, ys, color=COLOURS[place], lw=0.9)
            dots = panel.plot(across[:, 0], up[:, 0], _MARKERS[place], color=COLOURS[place])
            if self._series_key:
                canvas.explain(f"{self._series_key} = {series}", dots)
        if refuted := [(point.x.mean, point.y.mean) for point in points if point.configuration.refuted]:
            canvas.explain("refuted", panel.plot(*np.array(refuted).T, "x", color=CLAIM, ms=10, mew=1.6))
        low, high = min(point.x.low for point in points), max(point.x.high for point in points)
        if may_be_logarithmic and high > _LOG_FROM_RATIO * low > 0:
            panel.set_xscale("log")
            tick_decades(panel.xaxis, *panel.get_xlim())
        elif high - low < 0.1 * high:
            panel.set_xlim(0, 2 * high)
        if len(points) <= _MOST_NUMBERED:
            for together in grouped(points, lambda point: (f"{point.x.mean:.3g}", f"{point.y.mean:.3g}")).values():
                numbers = ", ".join(str(point.configuration.number) for point in together)
                panel.annotate(
                    numbers, (together[0].x.mean, together[0].y.mean), (6, 4), textcoords="offset points", fontsize=7.5
                )

    def _series_of(self, configuration: Configuration) -> str:
        return wording.setting_text(configuration.settings.get(self._series_key))


def _audited_figure(group: Sequence[Configuration]) -> str:
    """One that answers the same question for all, where there is one."""
    shared = (figure for figure in ("epsilon_aimed", "epsilon_canary") if all(each.spread(figure) for each in group))
    return next(shared, "epsilon_lower")


def _whose(figure: str, group: Sequence[Configuration]) -> str:
    worst, canary = f"what the worst {group[0].claim.unit} could leak", "what the canary leaks"
    meaning = {"epsilon_aimed": worst, "epsilon_canary": canary}.get(figure, f"for some {worst}, for others {canary}")
    return f"The audited ε here is {meaning}."


def _series_key(configurations: Sequence[Configuration]) -> str:
    """The setting that colours the points, if one has few enough values."""
    keys = [key for key in configurations[0].settings if key not in _STRENGTH_KEYS] if configurations else []
    for key in sorted(keys, key=lambda key: key != "privacy.mechanism"):
        if 1 < len({wording.setting_text(each.settings[key]) for each in configurations}) <= len(_MARKERS):
            return key
    return ""
