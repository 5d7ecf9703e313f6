"""The sentences and figures that the terminal and the page share."""

import json
import re
from typing import Any

from fedsemi.results.result import Claim, Result, Row, SweepResult
from fedsemi.scenario.games import game_of
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.looks import FALSE_ALARM_RATE

GAUSSIAN_CAVEAT = "The Gaussian reading is a lower bound only if the mechanism's trade-off curve is Gaussian."
CEILING_MEANING = "The ceiling is what a perfect attack could certify with these trials."
GAUSSIAN_LABEL = "Gaussian reading (conditional)"
_STRONGER_OBSERVERS = {"messages": "each client's own message", "steps": "every step of each client's training"}
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def number(value: float | None, digits: int = 2) -> str:
    if value is None:
        return "–"
    return f"{value:.3g}" if abs(value) >= 1e5 or 0 < abs(value) < 10**-digits else f"{value:.{digits}f}"


def percent(share: float) -> str:
    return f"{100 * share:.6g}%"


def p_text(p_value: float | None) -> str:
    return "p < 1e-10" if p_value is not None and p_value < 1e-10 else f"p = {p_value:.2g}"


def scope(claim: Claim) -> str:
    return "the whole run" if claim.covers == "run" else "one round"


def claim_sentence(claim: Claim) -> str:
    if claim.epsilon is None:
        return "No privacy is claimed."
    return (
        f"Claimed: ε = {number(claim.epsilon)} at δ = {claim.delta:g} for {scope(claim)}, "
        f"at {claim.unit} level, with {claim.neighbours} neighbours."
    )


def verdict_title(verdict: str | None) -> str:
    return {"refuted": "Refuted", "not-refuted": "Not refuted", "no-claim": "No claim"}.get(verdict or "", "Incomplete")


def verdict_sentence(result: Result) -> str:
    claim = result.claim
    bound = f"ε ≥ {number(result.epsilon_lower)} at {percent(result.confidence)} confidence"
    if result.verdict == "no-claim":
        return f"There is no claim to test. The audit shows {bound}, at δ = {claim.delta:g}."
    claimed, p_value = f"the claimed ε = {number(claim.epsilon)}", p_text(result.p_value)
    if result.exceeded == "epsilon":
        return f"The system leaks more than it claims: the audit shows {bound}, above {claimed} ({p_value})."
    if result.exceeded == "curve":
        return (
            f"The attack does better than the claimed mechanism allows ({p_value}), so the system is not that "
            f"mechanism. The audit shows {bound}, which does not by itself exceed {claimed}."
        )
    above = claim.epsilon is not None and result.epsilon_lower > claim.epsilon
    doubt = (
        f" That is above it, but short of the {percent(FALSE_ALARM_RATE)} level of a refutation: run more trials."
        * above
    )
    return (
        f"The audit shows {bound}, against {claimed} ({p_value}).{doubt} "
        "This does not prove the system private: a stronger attack may exist."
    )


def sweep_sentence(sweep: SweepResult) -> str:
    count = len(sweep.cells)
    failed = f" {len(sweep.failed)} of the cells failed." if sweep.failed else ""
    if sweep.p_value is None:
        return f"No finished cell has a claim to test.{failed}"
    corrected = f"({p_text(sweep.p_value)}, corrected for {count} cells)"
    if sweep.verdict == "refuted":
        return f"At least one cell leaks more than it claims {corrected}.{failed}"
    return f"No claim is refuted {corrected}. This does not prove them true.{failed}"


def round_label(row: Row) -> str:
    return "run" if row.round is None else str(row.round)


def printable(value: object) -> str:
    """Control characters are not allowed in SVG, and a file's name need not be valid Unicode."""
    return _UNPRINTABLE.sub("\N{REPLACEMENT CHARACTER}", str(value))


def setting_text(value: Any) -> str:
    if value is None:
        return "–"
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, default=str)


def row_title(row: Row) -> str:
    return row.attack if row.round is None else f"{row.attack}, round {row.round}"


def stronger_observer(result: Result, scenario: Scenario) -> str | None:
    """What else the claim lets an observer see, where that is more than the global models."""
    return None if result.claim.epsilon is None else _STRONGER_OBSERVERS.get(result.claim.observer)


def game_sentence(scenario: Scenario) -> str:
    return game_of(scenario).sentence.format(**dict(scenario.audit))


def comparison_sentence(refuted: int, claims: int, failed: int) -> str:
    """Runs that were picked by hand have no joint verdict."""
    failures = f" {failed} of the cells failed." if failed else ""
    if refuted:
        return f"The audit refutes the claim of {refuted} of the {claims} that make one.{failures}"
    return ("No claim is refuted. This does not prove them true." if claims else "None has a claim to test.") + failures
