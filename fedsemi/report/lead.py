"""What a run's report opens with: one sentence on the verdict, and how each claimed ε stands."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property

from fedsemi.core.claims import Covers
from fedsemi.report import wording
from fedsemi.report.numbers import apart, digits_apart, floored, p_text, percent, rate_text, share_text
from fedsemi.report.questions import strongest
from fedsemi.report.violation import Violation, curve_violation
from fedsemi.results.result import AIMED, Result
from fedsemi.stats.looks import FALSE_ALARM_RATE

# Shares of a claim that are certified. From the first, a better analysis could gain a tenth at most. Below the
# second, the bound would have to more than double to reach the claim.
_TIGHT, _WEAK = 0.9, 0.5
# A larger p-value says nothing, and is not shown.
_SUSPECT = 0.05


@dataclass(frozen=True)
class Standing:
    """Of the ε claimed for one round, or for the whole run."""

    covers: Covers
    label: str
    figure: str
    sentence: str
    remark: str = ""
    refuted: bool = False


@dataclass(frozen=True)
class Lead:
    result: Result

    @property
    def title(self) -> str:
        return wording.verdict_title(self.result.verdict)

    @property
    def sentence(self) -> str:
        return next(_OPENINGS[self.result.verdict](self))

    @property
    def details(self) -> list[str]:
        """What must be read with that sentence."""
        return [text for text in _OPENINGS[self.result.verdict](self) if text][1:]

    @cached_property
    def standings(self) -> list[Standing]:
        """A refuted one comes first."""
        result, claim, training = self.result, self.result.claim, self.result.training
        found = [self._standing(claim.covers, result.epsilon_lower, claim.epsilon)]
        if claim.covers == "round" and training.epsilon_lower is not None:
            found.append(self._standing("run", training.epsilon_lower, training.epsilon))
        return sorted(found, key=lambda standing: not standing.refuted)

    @cached_property
    def violation(self) -> Violation | None:
        return curve_violation(self.result) if wording.is_refuted_by_curve(self.result) else None

    @property
    def caveats(self) -> list[str]:
        return wording.caveats(self.result.rows, self.result.training)

    @property
    def notes(self) -> list[str]:
        """The caveats stand beside the figures instead."""
        return [note for note in self.result.notes if note not in self.caveats]

    @property
    def digits(self) -> int:
        """For the rows' bounds, so that they read like the headline."""
        return digits_apart(self.result.epsilon_lower, self.result.claim.epsilon)

    def source(self, covers: Covers) -> str:
        """Of the certified figure."""
        result, worst = self.result, f"the worst {self.result.claim.unit}"
        if covers != result.claim.covers and not result.training.composed_steps:
            return f"For {worst}, sending the same update in each of its turns."
        if covers != result.claim.covers:
            return f"For {worst}, taking part like any other; composed of {result.training.composed_steps:,} steps."
        row = self.violation.row if self.violation else strongest(result.rows)
        composed = f", composed of {row.composed_steps:,} steps" if row.composed_steps else ""
        return f"For {worst if row.attack == AIMED else 'this canary'}, by {wording.row_title(row)}{composed}."

    def _standing(self, covers: Covers, lower: float, claimed: float | None) -> Standing:
        result, subject, (low, high) = self.result, self._subject(covers), apart(lower, claimed)
        if claimed is None:
            sentence = f"{subject}'s true ε is at least {low}, and there is no claim to test."
            return Standing(covers, "Nothing is claimed", f"ε ≥ {low}", sentence)
        if covers in result.refutes:
            return self._refuted(covers, lower, claimed)
        if covers == "run" and result.refutes:
            sentence = f"{subject}'s claimed ε rests on the refuted claim for a round, so do not rely on it."
            return Standing(covers, "In doubt", f"ε ≥ {low}", sentence, f"Its true ε is at least {low}.")
        if lower > claimed:
            sentence = f"{subject}'s ε appears to be at least {low}, above the claimed {high}."
            remark = "That is short of a refutation, and may be chance."
            return Standing(covers, "In doubt", f"ε ≥ {low}", sentence, remark)
        label, remark = self._tightness(covers, lower, claimed)
        sentence = f"{subject}'s true ε is between {low} and {high}, if the claim holds."
        return Standing(covers, "Not refuted" if result.refutes else label, f"{low} ≤ ε ≤ {high}", sentence, remark)

    def _tightness(self, covers: Covers, lower: float, claimed: float) -> tuple[str, str]:
        share = share_text(lower, claimed) if claimed else "all"
        if lower >= _TIGHT * claimed:
            return "Tight", f"The claim is tight: the audit certifies {share} of it."
        advice = wording.advice(self.result.scenario) if covers == self.result.claim.covers else ""
        if lower >= _WEAK * claimed:
            remark = f"The audit certifies {share} of the claim. The rest may be slack in the claim, or in the audit."
            return "Not refuted", remark
        return "Audit too weak to say", (
            f"The audit is too weak to say whether the claim holds: it certifies only {share} of it. "
            f"The claim may also be loose. {advice}"
        ).strip()

    def _refuted(self, covers: Covers, lower: float, claimed: float) -> Standing:
        opening, (low, high) = f"{self._subject(covers)} leaks more than is claimed", apart(lower, claimed)
        if lower > claimed:
            sentence = f"{opening}: its ε is at least {low}, where {high} is claimed."
            return Standing(covers, "Refuted", f"ε ≥ {low}, not {high}", sentence, refuted=True)
        remark = f"The claimed ε = {high} is derived from a limit that is broken, so it does not stand."
        if covers != self.result.claim.covers or not (found := self.violation):
            sentence = f"{opening}: an attack does better than the claimed mechanism allows."
            return Standing(covers, "Refuted", "More than allowed", sentence, remark, refuted=True)
        times, certified = apart(found.times, 1.0)[0], found.row.attack == AIMED
        sentence = (
            f"{opening}: at a false-positive rate of {rate_text(found.fpr)}, {found.row.attack} detects a "
            f"{self.result.claim.unit} {'at least' if certified else 'about'} {times} times as often "
            "as the claim allows."
        )
        if found.noise_share is not None and (share := math.ceil(100 * found.noise_share)) < 100:
            remark = (
                f"That is as if the noise were {'at most' if certified else 'about'} {share}% of the claim. {remark}"
            )
        return Standing(covers, "Refuted", f"{times} × the allowed power", sentence, remark, refuted=True)

    def _subject(self, covers: Covers) -> str:
        if covers == "run":
            return "The whole run"
        rounds = {row.round for row in self.result.rows}
        return "One round" if None in rounds else "This round" if len(rounds) == 1 else "The worst round"


def headline_sentence(result: Result) -> str:
    """Beside the table that marks its row."""
    if len(result.rows) == 1:
        return ""
    digits = digits_apart(result.epsilon_lower, result.claim.epsilon)
    return (
        f"The strongest row, {wording.row_title(strongest(result.rows))}, gives the headline: "
        f"ε ≥ {floored(result.epsilon_lower, digits)}, once corrected for choosing among {len(result.rows):,} rows."
    )


def _error_rates(result: Result) -> str:
    bounds = f"Each bound has {percent(result.confidence)} confidence, at δ = {result.claim.delta:g}."
    if result.claim.epsilon is None:
        return bounds
    if result.claim.covers == "round" and result.training.epsilon_lower is not None:
        return (
            f"{bounds} The tests of one round and of the whole run share a {percent(FALSE_ALARM_RATE)} chance of "
            "refuting true claims."
        )
    return f"{bounds} A true claim is refuted in at most {percent(FALSE_ALARM_RATE)} of audits."


def _refuted(lead: Lead) -> Iterator[str]:
    result, first = lead.result, lead.standings[0]
    tests = [wording.SCOPES[covers] for covers in result.refutes]
    which = "Both tests refute" if len(tests) > 1 else f"The test of {tests[0]} refutes"
    yield from (first.sentence, first.remark, f"{which} ({p_text(result.p_value)}). {_error_rates(result)}")


def _not_refuted(lead: Lead) -> Iterator[str]:
    first = lead.standings[0]
    yield from (first.sentence, first.remark)
    if (p_value := lead.result.p_value) is not None and p_value <= _SUSPECT:
        # Rounded up, so that it cannot seem to reach the level.
        yield (
            f"There is some evidence against the claim (p ≤ {math.ceil(1e4 * p_value) / 1e4:g}), but a refutation "
            f"needs p ≤ {FALSE_ALARM_RATE:g}. {wording.advice(lead.result.scenario)}"
        )
    yield f"This does not prove the system private: a stronger attack may exist. {_error_rates(lead.result)}"


def _inconclusive(lead: Lead) -> Iterator[str]:
    yield from (lead.result.doubt or "", lead.standings[0].sentence, _error_rates(lead.result))


def _no_claim(lead: Lead) -> Iterator[str]:
    yield from (lead.standings[0].sentence, _error_rates(lead.result))


# By verdict: the leading sentence, then what must be read with it.
_OPENINGS: dict[str, Callable[[Lead], Iterator[str]]] = {
    "refuted": _refuted,
    "not-refuted": _not_refuted,
    "inconclusive": _inconclusive,
    "no-claim": _no_claim,
}
