"""Checks across the keys of a resolved scenario."""

from collections.abc import Iterator

from fedsemi.scenario.catalog import ATTACKS, MEAN_GAME_ATTACKS
from fedsemi.scenario.defaults import abort_rate, needs_calibration
from fedsemi.scenario.inputs import input_problems
from fedsemi.scenario.own_code import own_code_problems
from fedsemi.scenario.schema import Scenario
from fedsemi.core.settings import Problem

RIVAL_KEYS = (
    ("privacy.noise_multiplier", "privacy.target_epsilon", "privacy.epsilon"),
    ("training.local_epochs", "training.local_steps"),
)
_LEAST_CALIBRATION = 20
_MOST_SCORES = 2_000_000_000


def problems(scenario: Scenario) -> Iterator[Problem]:
    yield from _rivals(scenario)
    yield from _rounds(scenario)
    yield from _statistics(scenario)
    if scenario.audit.game == "mean":
        yield from _mean_game(scenario)
        return
    yield from input_problems(scenario.data, scenario.model, scenario.base_folder)
    yield from own_code_problems(scenario)
    yield from _cohort(scenario)
    yield from _mechanism(scenario)
    yield from _attacks(scenario)
    if scenario.audit.game == "one-run":
        yield from _one_run(scenario)
    if scenario.compute.device == "cpu" and scenario.compute.gpus_per_worker:
        yield Problem("compute.gpus_per_worker", 'compute.device is "cpu". Remove one of the two.')


def _rivals(scenario: Scenario) -> Iterator[Problem]:
    for rivals in RIVAL_KEYS:
        given = [key for key in rivals if getattr(scenario, key.split(".")[0]).states(key.split(".")[1])]
        if len(given) > 1:
            yield Problem(given[1], f"cannot stand beside {given[0]}. Keep one of the two.", rivals)


def _rounds(scenario: Scenario) -> Iterator[Problem]:
    audit, last = scenario.audit, scenario.training.rounds
    if isinstance(audit.rounds, list) and audit.rounds[-1] > last:
        yield Problem(
            "audit.rounds",
            f"round {audit.rounds[-1]} is past the last round, {last}. "
            f"Choose rounds from 1 to {last}, or raise training.rounds.",
            ("training.rounds",),
        )
    if scenario.sampled and audit.rounds != "all":
        yield Problem("audit.rounds", 'a "sampled" client is eligible in every round. Remove this key, or use "all".')
    elif audit.rounds == "uniform" and audit.game == "replay":
        yield Problem("audit.rounds", '"uniform" needs whole runs. Set audit.game = "full".', ("audit.game",))


def _statistics(scenario: Scenario) -> Iterator[Problem]:
    audit = scenario.audit
    if needs_calibration(scenario) and audit.calibration_trials < _LEAST_CALIBRATION:
        yield Problem(
            "audit.calibration_trials",
            f"this estimator or attack is fitted on calibration trials. Give at least {_LEAST_CALIBRATION}, "
            "or remove the key.",
        )
    rows = len(audit.rounds) if isinstance(audit.rounds, list) else 1
    if audit.rounds == "all" and not scenario.sampled:
        rows = scenario.training.rounds
    scores = 2 * rows * len(audit.attacks) * audit.trials
    if scores > _MOST_SCORES and audit.game != "one-run":
        yield Problem(
            "audit.trials",
            f"this audit would store {scores:,} scores, and the limit is {_MOST_SCORES:,}. "
            "Use fewer trials, rounds or attacks.",
        )


def _cohort(scenario: Scenario) -> Iterator[Problem]:
    cohort, data = scenario.training.clients_per_round, scenario.data
    # A natural partition's population is known once the data is read, and is checked then.
    if cohort > data.clients and (data.partition not in ("natural", "auto") or data.states("clients")):
        yield Problem(
            "training.clients_per_round",
            f"a cohort of {cohort} is larger than the population, data.clients = {data.clients}. "
            f"Use at most {data.clients}.",
            ("data.clients",),
        )


def _mechanism(scenario: Scenario) -> Iterator[Problem]:
    privacy, training = scenario.privacy, scenario.training
    if scenario.flower.in_use:
        return
    if privacy.epsilon is not None:
        yield Problem(
            "privacy.epsilon",
            "a bare claim is for your own code under [flower]. To size the noise, use privacy.target_epsilon.",
        )
    if privacy.mechanism == "ftrl" and training.sampling != "cyclic":
        yield Problem("training.sampling", 'the claim of "ftrl" rests on a fixed schedule. Use "cyclic".')
    if privacy.mechanism == "distributed":
        if training.sampling == "poisson":
            yield Problem(
                "training.sampling",
                '"distributed" shares noise over a fixed cohort. Use "fixed" or "cyclic".',
            )
        if (privacy.min_survivors or 0) > training.clients_per_round:
            yield Problem(
                "privacy.min_survivors",
                f"every round would abort. Use at most the cohort's size, {training.clients_per_round}.",
                ("training.clients_per_round",),
            )
        elif (aborted := abort_rate(scenario)) > 0.5:
            yield Problem(
                "privacy.min_survivors",
                f"{aborted:.0%} of rounds would get fewer replies and abort. Lower it, or training.dropout.",
                ("training.clients_per_round", "training.dropout"),
            )


def _attacks(scenario: Scenario) -> Iterator[Problem]:
    audit = scenario.audit
    for name in audit.attacks:
        attack = ATTACKS[name]
        if audit.game == "replay" and not attack.knows_round:
            yield Problem(
                "audit.attacks",
                f'"{name}" looks at a whole run, and a replay starts at τ. Set audit.game = "full".',
                ("audit.game",),
            )
        elif attack.observes == "losses" and scenario.canary.kind == "update":
            yield Problem(
                "audit.attacks",
                f'"{name}" needs the canary\'s loss, and an "update" canary has no data. '
                'Set canary.kind = "outlier", or another kind.',
            )
        elif name == "semi-paper" and _units_in_a_step(scenario) < 2:
            yield Problem(
                "audit.attacks",
                '"semi-paper" needs a cohort (under "dp-sgd", a batch) of at least 2. Use "semi".',
            )


def _units_in_a_step(scenario: Scenario) -> int:
    return scenario.training.clients_per_round * (scenario.training.batch_size if scenario.record_level else 1)


def _one_run(scenario: Scenario) -> Iterator[Problem]:
    audit, mechanism = scenario.audit, scenario.privacy.mechanism
    if mechanism not in ("none", "central", "ftrl"):
        yield Problem(
            "audit.game",
            f'"one-run" adds many clients to each round, which would change what "{mechanism}" does. '
            'Use "replay" or "full".',
        )
    if scenario.canary.kind not in ("update", "natural", "mislabelled"):
        yield Problem("canary.kind", '"one-run" takes "update", "natural" or "mislabelled" canaries.')
    elif scenario.canary.kind != "update" and scenario.replaces:
        yield Problem("canary.kind", 'under "replace", "one-run" takes "update" canaries alone.')
    if scenario.sampled and scenario.training.sampling == "cyclic":
        yield Problem("canary.participation", 'a "cyclic" schedule has no turns for canaries. Use "once".')
    if audit.attacks != ["semi"]:
        yield Problem("audit.attacks", '"one-run" scores its canaries with "semi" alone. Remove this key.')
    if audit.rounds in ("auto", "uniform"):
        yield Problem("audit.rounds", '"one-run" spreads its canaries over "all" rounds, or over a list.')
    if audit.estimator != "rank":
        yield Problem("audit.estimator", '"one-run" has bounds of its own. Remove this key.')
    if audit.stop_early:
        yield Problem("audit.stop_early", '"one-run" trains once, so it cannot stop early. Remove this key.')


def _mean_game(scenario: Scenario) -> Iterator[Problem]:
    audit = scenario.audit
    for name in audit.attacks:
        if name not in MEAN_GAME_ATTACKS:
            yield Problem(
                "audit.attacks", f'"{name}" needs a model. The mean game has: {", ".join(MEAN_GAME_ATTACKS)}.'
            )
    if audit.rounds == "auto":
        yield Problem("audit.rounds", "every round of the mean game leaks alike. Name one, like [1].")
    if scenario.sampled:
        yield Problem("canary.participation", 'the mean game inserts its target "once".')
    if audit.release_every != 1:
        yield Problem("audit.release_every", 'the mean game releases every mean; "final" sees the last alone.')
    if scenario.flower.in_use:
        yield Problem("audit.game", "the mean game runs no Flower code. Remove [flower].")
