"""The sentences that say what a result's figures do and do not mean."""

from collections.abc import Iterator, Sequence

from fedsemi.core.records import Claim, TrainingSummary
from fedsemi.core.subject import Quality
from fedsemi.report.wording import advice, caveats
from fedsemi.results.result import AIMED, Row
from fedsemi.scenario.games import game_of
from fedsemi.scenario.schema import Scenario


def outcome_notes(
    scenario: Scenario,
    claim: Claim,
    rows: Sequence[Row],
    training: TrainingSummary,
    looks: int,
    extension: int,
    stopped_early: bool,
    first: Quality | None,
    last: Quality | None,
) -> Iterator[str]:
    if first and last and last.has_diverged_from(first):
        yield (
            f"Training diverged: the test loss rose from {first.loss:.3g} to {last.loss:.3g}. The bounds hold for "
            "this run, but say little about a model that learns. Lower the learning rates or the noise."
        )
    yield from game_of(scenario).scope(scenario, claim)
    if scenario.canary.client is not None and claim.covers == "round":
        yield (
            "The client's other turns are the same in both worlds, so this is what one more round tells about it. "
            "Predicted figures are no bounds."
        )
    yield from caveats(rows, training)
    best = max(rows, key=lambda row: row.epsilon_lower)
    ceiling = best.epsilon_ceiling
    # Where no step could be composed, no budget is large enough.
    limited = not stopped_early and training.composed_steps != 0
    if claim.epsilon is not None and ceiling is not None and ceiling < claim.epsilon and limited:
        budget = "pairs" if best.attack == AIMED else game_of(scenario).budget
        yield f"With so few {budget}, not even a perfect attack could certify the claimed ε. {advice(scenario)}"
    if len(rows) > 1:
        yield "Each row's bound holds by itself. The headline and the verdict are corrected for all rows."
    if stopped_early:
        yield f"The audit stopped as soon as the claim was refuted. {advice(scenario)}"
    if looks > 1:
        yield f"The bounds and the verdict are corrected for {looks} chances to stop early."
    if extension > 1:
        yield (
            f"This is look {extension} at this folder's trials, since its budget has changed. The bounds "
            f"and the verdict spend 1/{extension * (extension + 1)} of their usual error rates."
        )
