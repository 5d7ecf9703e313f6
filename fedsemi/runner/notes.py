"""The sentences that say what a result's figures do and do not mean."""

from collections.abc import Iterator, Sequence

from fedsemi.simulator.evaluation import Quality
from fedsemi.results.result import Claim, Row
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.looks import Looks
from fedsemi.stats.mean_game import exact_errors


def outcome_notes(
    scenario: Scenario,
    claim: Claim,
    rows: Sequence[Row],
    looks: Looks,
    stopped_early: bool,
    first: Quality | None,
    last: Quality | None,
) -> Iterator[str]:
    if first and last and last.has_diverged_from(first):
        yield (
            f"Training diverged: the test loss rose from {first.loss:.3g} to {last.loss:.3g}. The bounds hold for "
            "this run, but say little about a model that learns. Lower the learning rates or the noise."
        )
    yield _scope(scenario, claim)
    best = max(rows, key=lambda row: row.epsilon_lower)
    if claim.epsilon is not None and best.epsilon_ceiling < claim.epsilon:
        more = "canaries" if scenario.audit.game == "one-run" else "trials"
        yield f"With so few {more}, not even a perfect attack could certify the claimed ε. Raise audit.{more}."
    if len(rows) > 1:
        yield "Each row's bound holds by itself. The headline and the verdict are corrected for all rows."
    if stopped_early:
        yield "The audit stopped as soon as the claim was refuted. Further trials or rounds may give a higher bound."
    if len(looks.counts) > 1:
        yield f"The bounds and the verdict are corrected for {len(looks.counts)} chances to stop early."
    if looks.extension > 1:
        yield (
            f"This is look {looks.extension} at this folder's trials, since audit.trials has changed. The bounds "
            f"and the verdict spend 1/{looks.extension * (looks.extension + 1)} of their usual error rates."
        )


def _scope(scenario: Scenario, claim: Claim) -> str:
    game, mean = scenario.audit.game, scenario.mean
    if game == "mean":
        (alpha, beta), (last_alpha, last_beta) = (
            exact_errors(mean.dimension, draws, mean.mahalanobis, 0.0)
            for draws in (mean.batch_size, mean.batch_size * scenario.training.rounds)
        )
        return (
            f"Exact false-alarm and miss rates at a score of 0: {alpha:.4f} and {beta:.4f} for semi; "
            f"{last_alpha:.4f} and {last_beta:.4f} for final."
        )
    if scenario.sampled:
        if game == "replay":
            return (
                "Every round is replayed from one trunk and their evidence is added up. That tests the accountant's "
                'composition; to bound the whole run\'s ε itself, use audit.game = "full".'
            )
        return f"The canary is sampled like any {claim.unit} in real training runs, so this bounds the whole run's ε."
    if claim.covers == "run":
        return (
            "A claim on the whole run may count on sampling, so the auditing client has a seat only when your strategy "
            'samples it, in one replayed round. A claim on one round, privacy.covers = "round", is tested far harder.'
        )
    source = "It is measured on replays from one training run. " if game == "replay" else ""
    return (
        f"The bound is for a {claim.unit} that is certainly in one round and in no other. {source}"
        "It does not bound the whole run's ε, which may count on sampling and be lower."
    )
