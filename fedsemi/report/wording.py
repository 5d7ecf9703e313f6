"""The sentences that the terminal, the page and the result's notes share."""

import json
import re
from collections.abc import Sequence
from typing import Any

from fedsemi.core.records import Claim, TrainingSummary
from fedsemi.report.numbers import number, p_text
from fedsemi.results.result import AIMED, Result, Row, SweepResult
from fedsemi.scenario.games import game_of
from fedsemi.scenario.schema import Scenario

GAUSSIAN_CAVEAT = "The Gaussian reading is a lower bound only if the mechanism's trade-off curve is Gaussian."
CEILING_MEANING = "The ceiling is what a perfect attack could certify with these trials."
GAUSSIAN_LABEL = "Gaussian reading (conditional)"
COMPOSED_CAVEAT = (
    "A composed bound assumes that a step protects no better in other states than in those replayed, and that "
    "participation is drawn independently."
)
CAP_MEANING = (
    "A bound near 690 for a step is the cap of the arithmetic: there is no noise to speak of, and the true ε may be "
    "infinite."
)
REFUTED_BY = (
    'A refutation names its test: "round" or "run" where that ε is exceeded, and "curve" where an attack has more '
    "power than the claim allows. A bound below a refuted claim does not clear it."
)
# The cap is the logarithm of 1e300, less a little where the attack misses some pairs.
NEAR_CAP = 650
SCOPES = {"round": "one round", "run": "the whole run"}
OBSERVERS = {
    "models": "the global models",
    "messages": "each client's own message",
    "steps": "every step of each client's training",
}
_TITLES = {"refuted": "Refuted", "not-refuted": "Not refuted", "inconclusive": "Inconclusive", "no-claim": "No claim"}
_CANARIES = {
    "update": "an oversized update, made of no data, in a direction in which honest clients hardly move",
    "natural": "a {unit} like any other, drawn from rows that the training does not use",
    "mislabelled": "a real {unit}, drawn from rows that the training does not use and given wrong labels",
    "outlier": "the real {unit} that stands out most among the candidates",
    "crafted": "a {unit} whose input was optimised so that its clipped update stands out most",
    "text": "a {unit} that holds the secret sentence and nothing else",
}
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b\x0c\x0e-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def scope(claim: Claim) -> str:
    return SCOPES[claim.covers]


def claim_sentence(claim: Claim, refuted: bool = False) -> str:
    if claim.epsilon is None:
        return "No privacy is claimed."
    return (
        f"Claimed{', and refuted' * refuted}: ε = {number(claim.epsilon)} at δ = {claim.delta:g} for {scope(claim)}, "
        f"at {claim.unit} level, with {claim.neighbours} neighbours."
    )


def verdict_title(verdict: str | None) -> str:
    return _TITLES[verdict] if verdict else "Incomplete"


def is_refuted_by_curve(result: Result) -> bool:
    """Then the bound on ε, set beside the claim, would read as a pass."""
    claim = result.claim
    return claim.covers in result.refutes and claim.epsilon is not None and result.epsilon_lower <= claim.epsilon


def refuted_by(result: Result) -> list[str]:
    """Which tests refute, in a word each."""
    return [
        "curve" if covers == result.claim.covers and is_refuted_by_curve(result) else covers
        for covers in result.refutes
    ]


def caveats(rows: Sequence[Row], training: TrainingSummary) -> list[str]:
    """What must be said wherever these bounds are shown."""
    composed = training.composed_steps or any(row.composed_steps for row in rows)
    capped = any(row.attack == AIMED and row.epsilon_lower >= NEAR_CAP for row in rows)
    return [COMPOSED_CAVEAT] * bool(composed) + [CAP_MEANING] * capped


def advice(scenario: Scenario) -> str:
    """How to get a higher bound."""
    game = game_of(scenario)
    # A larger budget would only add chances to stop, each of which costs some of the bound.
    if scenario.audit.stop_early:
        return "For a higher bound, turn off audit.stop_early."
    # Under `replace`, pairs reach half the sensitivity.
    if scenario.replaces or not (game.replays or AIMED in scenario.audit.attacks):
        return f"For a higher bound, raise audit.{game.budget}."
    if AIMED in scenario.audit.attacks:
        return "For a higher bound, raise audit.pairs."
    return f'To test the claim at its worst case, add "{AIMED}" to audit.attacks.'


def sweep_sentence(sweep: SweepResult) -> str:
    count = len(sweep.cells)
    failed = f" {len(sweep.failed)} of the cells failed." if sweep.failed else ""
    if sweep.p_value is None:
        return f"No finished cell has a claim to test.{failed}"
    if sweep.verdict == "refuted":
        corrected = f"{p_text(sweep.p_value)}, corrected for {count} cells"
        return f"At least one cell leaks more than it claims ({corrected}).{failed}"
    alone = sum(bool(cell.result and cell.result.verdict == "refuted") for cell in sweep.cells)
    doubt = f" Taken alone, {alone} would be refuted." if alone else ""
    if unsure := sum(bool(cell.result and cell.result.verdict == "inconclusive") for cell in sweep.cells):
        doubt += f" In {unsure} of them the audit could have missed a violation."
    return f"No claim is refuted, allowing for {count} cells.{doubt} This does not prove them true.{failed}"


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
    return row.attack if row.round is None else f"{row.attack} in round {row.round}"


def canary_sentence(scenario: Scenario, claim: Claim) -> str:
    if not game_of(scenario).federated:
        return "The canary is one point in one batch."
    kind = _CANARIES.get(scenario.canary.kind, "a {unit} that your own code draws").format(unit=claim.unit)
    if scenario.audits_own_records:
        return "The canary is one of a client's real records, in one round. The other records have no gradient."
    if scenario.flower.in_use and scenario.canary.kind == "update":
        kind = "the update that probes found to leak most"
    if scenario.canary.client is not None:
        kind = "one of the data's own clients, with the rows that it holds"
    when = "may be sampled in every round" if scenario.sampled else "is in one round and in no other"
    return f"The canary is {kind}. It {when}."


def client_label(position: int, name: str | None) -> str:
    return f"client {position}" if name is None else printable(name)


def clients_sentence(result: Result) -> str:
    audited, *others = (client_label(client.position, client.name) for client in result.clients)
    if not others:
        return f"The audit is of {audited}."
    return f"The audit is of {audited}, which is predicted to leak most. Next are {', '.join(others[:3])}."


def aimed_sentence(claim: Claim) -> str:
    return (
        f"The {AIMED} attack gives a {claim.unit} the largest update that clipping allows, and aims its replays at the "
        "rare outcomes on which ε rests. Real data may leak far less."
    )


def game_sentence(scenario: Scenario) -> str:
    return game_of(scenario).sentence.format(**dict(scenario.audit))


def comparison_sentence(refuted: int, claims: int, failed: int) -> str:
    """Runs that were picked by hand have no joint verdict."""
    failures = f" {failed} of the cells failed." if failed else ""
    if refuted:
        return f"The audit refutes the claim of {refuted} of the {claims} that make one.{failures}"
    return ("No claim is refuted. This does not prove them true." if claims else "None has a claim to test.") + failures
