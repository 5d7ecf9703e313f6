"""Checks across the keys of a resolved scenario."""

from collections.abc import Iterator

from fedsemi.core.settings import Problem
from fedsemi.core.usercode import users_code_in
from fedsemi.scenario.games import game_of
from fedsemi.scenario.inputs import input_problems
from fedsemi.scenario.options import mechanism_options, option_problems
from fedsemi.scenario.own_code import judges_observer, own_code_problems
from fedsemi.scenario.schema import Scenario

RIVAL_KEYS = (
    ("privacy.noise_multiplier", "privacy.target_epsilon", "privacy.epsilon"),
    ("training.local_epochs", "training.local_steps"),
)
# Five folds of a fit, with four trials in each.
_LEAST_CALIBRATION = 20
# 16 GB on disk.
_MOST_SCORES = 2_000_000_000


def problems(scenario: Scenario) -> Iterator[Problem]:
    game = game_of(scenario)
    yield from _rivals(scenario)
    yield from _rounds(scenario)
    yield from _statistics(scenario)
    if game.federated:
        yield from input_problems(scenario.data, scenario.model, scenario.base_folder)
        yield from own_code_problems(scenario)
        yield from _cohort(scenario)
        yield from list(option_problems(scenario)) or _mechanism(scenario)
        yield from _attacks(scenario)
        yield from _own_client(scenario)
        yield from _language_canary(scenario)
        if scenario.compute.device == "cpu" and scenario.compute.gpus_per_worker:
            yield Problem("compute.gpus_per_worker", 'compute.device is "cpu". Remove one of the two.')
    yield from game.problems(scenario)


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


def _statistics(scenario: Scenario) -> Iterator[Problem]:
    audit = scenario.audit
    if game_of(scenario).needs_calibration(scenario) and audit.calibration_trials < _LEAST_CALIBRATION:
        yield Problem(
            "audit.calibration_trials",
            f"this estimator or attack is fitted on calibration trials. Give at least {_LEAST_CALIBRATION}, "
            "or remove the key.",
        )
    game = game_of(scenario)
    scores = 2 * len(game.insertions(scenario) or [None]) * len(audit.attacks) * getattr(audit, game.budget)
    if scores > _MOST_SCORES:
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
    mechanism = scenario.mechanism
    if training.sampling not in mechanism.samplings:
        choices = " or ".join(f'"{scheme}"' for scheme in mechanism.samplings)
        yield Problem("training.sampling", f'the claim of "{privacy.mechanism}" holds for {choices} alone. Use that.')
    with users_code_in(mechanism):
        found = list(mechanism.problems(mechanism_options(scenario), training))
    yield from found


def _attacks(scenario: Scenario) -> Iterator[Problem]:
    audit, covered = scenario.audit, scenario.mechanism.observers
    if audit.observer not in ("auto", *covered) and not judges_observer(scenario):
        yield Problem(
            "audit.observer",
            f'the claim of "{scenario.privacy.mechanism}" does not cover someone who sees {audit.observer}, so such an '
            f"audit would accuse a sound system. Use {' or '.join(covered)}.",
        )
    if "aimed" in audit.attacks and audit.rounds == "uniform" and not game_of(scenario).replays:
        yield Problem(
            "audit.attacks", '"aimed" is told its round. List audit.rounds, or take "aimed" out.', ("audit.game",)
        )
    for name, view in scenario.views.items():
        if view.observes == "losses" and scenario.canary.kind == "update":
            yield Problem(
                "audit.attacks",
                f'"{name}" needs the canary\'s loss, and an "update" canary has no data. '
                'Set canary.kind = "outlier", or another kind.',
            )
        elif name == "semi-paper" and _units_in_a_step(scenario) < 2:
            yield Problem(
                "audit.attacks",
                '"semi-paper" needs a cohort (at record level, a batch) of at least 2. Use "semi".',
            )


def _own_client(scenario: Scenario) -> Iterator[Problem]:
    if scenario.canary.client is None:
        return
    conflicts = {
        "is for the built-in system. Remove it, or [flower].": scenario.flower.in_use,
        f'audits a whole client, and "{scenario.privacy.mechanism}" protects one record. Use a client-level mechanism, '
        'or for the most exposed record, canary.kind = "outlier".': scenario.record_level,
        "brings its own rows, so it cannot stand beside canary.kind. Keep one.": scenario.canary.kind != "natural",
        'needs independent trials. Use audit.game = "replay" or "full".': game_of(scenario).method != "trials",
        '"aimed" brings a canary of its own. Add "semi" to audit.attacks.': scenario.audit.attacks == ["aimed"],
    }
    yield from (Problem("canary.client", message) for message, found in conflicts.items() if found)


def _language_canary(scenario: Scenario) -> Iterator[Problem]:
    canary, language = scenario.canary, scenario.model.pretrained is not None
    if language and canary.kind in ("mislabelled", "crafted"):
        yield Problem("canary.kind", f'"{canary.kind}" is not for a language model. Give canary.text in its place.')
    if canary.text is None:
        if canary.kind == "text":
            yield Problem("canary.text", 'canary.kind = "text" needs a sentence. Give one.')
        return
    conflicts = {
        "is blank. Write a sentence.": not canary.text.strip(),
        'needs a language model. Set model.kind = "hf:NAME" and data.language_column.': not language,
        "is the canary, so it cannot stand beside canary.kind or canary.client. Keep one.": canary.kind != "text",
    }
    yield from (Problem("canary.text", message) for message, found in conflicts.items() if found)


def _units_in_a_step(scenario: Scenario) -> int:
    return scenario.training.clients_per_round * (scenario.training.batch_size if scenario.record_level else 1)
