"""Defaults that follow the model's size and cost, which are known only once it is built."""

from collections.abc import Iterator

from fedsemi.scenario.defaults import resolve
from fedsemi.scenario.games import game_of
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.costs import FULL_REFERENCE, REFERENCE_VALUES, Costs
from fedsemi.simulator.inputs import Inputs

# The seconds of a core that a dear model's references get by default, and its independent trials.
_REFERENCE_SECONDS, _TRIAL_SECONDS = 20.0, 40.0
# The least that `audit.reference_size` takes; and with fewer trials a side, not even an AUC says much.
_LEAST_REFERENCE, _LEAST_TRIALS = 10, 50
# For each round that a trial weighs: its release, its sum, the test's weights and centre, and two stored updates.
VECTORS_FOR_A_ROUND = 6


def costs_of(scenario: Scenario, inputs: Inputs) -> Costs:
    return Costs(inputs.model, scenario.training.schedule, inputs.raw_split.clients.mean_size, scenario.record_level)


def played_rounds(scenario: Scenario) -> int:
    """About how many rounds an independent trial plays."""
    audit, last = scenario.audit, scenario.training.rounds
    if scenario.weighs_every_round or not game_of(scenario).replays or scenario.mechanism.correlated:
        return last
    return min(audit.release_every - 1 + (audit.horizon if audit.horizon != "auto" else 1), last)


def insertion_count(scenario: Scenario) -> int:
    return len(game_of(scenario).insertions(scenario) or [None])


def reference_count(scenario: Scenario) -> int:
    """The rounds at which mock clients are trained."""
    every_round = scenario.weighs_every_round or scenario.audit.rounds == "auto"
    return scenario.training.rounds if every_round else insertion_count(scenario)


def sized(written: Scenario, inputs: Inputs) -> Scenario:
    """With these defaults filled in, and all others still open."""
    usual = resolve(written)
    audit, costs, game = written.audit, costs_of(usual, inputs), game_of(usual)
    if usual.audit.attacks == ["semi", "aimed"] and not _semi_fits(usual, costs):
        audit = audit.with_defaults(attacks=["aimed"])
    if costs.is_dear:
        trained = usual.training.clients_per_round if game.from_start else usual.record_level
        losses = any(view.observes == "losses" for view in usual.views.values())
        played = played_rounds(usual)
        trial = costs.trial_seconds(played, trained) + losses * played * costs.loss_seconds
        trials = _TRIAL_SECONDS / (2 * trial * insertion_count(usual))
        references = _REFERENCE_SECONDS / (costs.unit_seconds * reference_count(usual))
        audit = audit.with_defaults(
            trials=_between(_LEAST_TRIALS, trials, usual.audit.trials),
            reference_size=_between(_LEAST_REFERENCE, references, usual.audit.reference_size),
        )
    return written.model_copy(update={"audit": audit})


def size_notes(scenario: Scenario, costs: Costs) -> Iterator[str]:
    """Of a resolved scenario."""
    audit, size = scenario.audit, f"With {costs.model.size:,} trained parameters"
    if audit.attacks == ["aimed"]:
        if not _semi_fits(scenario, costs):
            yield (
                f'{size}, "semi" is left out: its reference vectors do not fit in {REFERENCE_VALUES // 2**28} GiB. '
                '"aimed" needs none. Listed in audit.attacks, "semi" runs with as few as fit.'
            )
    elif costs.is_dear and (count := costs.references(audit.reference_size)) < FULL_REFERENCE:
        why = f"{size}, no more fit" if count < audit.reference_size else "For more, raise audit.reference_size"
        yield (
            f'"semi" has only {count} reference vectors, and a few stored updates stand in for all honest clients. '
            f"The bounds hold, but tell less of how real cohorts hide this canary. {why}."
        )


def _semi_fits(scenario: Scenario, costs: Costs) -> bool:
    return not costs.is_large and VECTORS_FOR_A_ROUND * played_rounds(scenario) * costs.model.size <= REFERENCE_VALUES


def _between(least: int, value: float, most: int) -> int:
    """Rounded to two digits."""
    return min(max(int(float(f"{value:.2g}")), least), most)
