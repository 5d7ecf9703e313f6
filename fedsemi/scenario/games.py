"""The games that `audit.game` names. Each chooses a subject and a method, and has its own defaults and checks."""

from collections.abc import Iterator
from typing import Any

from fedsemi.core.insertion import Insertion
from fedsemi.core.records import Claim
from fedsemi.core.settings import Problem
from fedsemi.scenario.schema import Scenario

# A trial that trains costs about fifty times one that only adds up stored updates.
_TRIALS, _TRAINED_TRIALS = 100_000, 2_000
# Aimed pairs then give the bound, and these are enough for the canary's own ROC.
_TRIALS_BESIDE_PAIRS = 10_000
# Beside pairs, trials on a user's code are for the gross faults that only one update shows.
_APP_TRIALS = 200
# Past the first rounds, whose updates are unlike the rest.
_USUAL_ROUND = 10
# Each round of a language model takes its own reference and trials, and so many show a trend.
_TEXT_ROUNDS = 5
_TEXT_ATTACKS = ["semi", "loss-diff", "loss-ratio"]


class Game:
    """Independent trials on a federation."""

    sentence: str
    """For the report. It is formatted with the `[audit]` table."""
    federated = True
    """Whether it trains a model on data."""
    method = "trials"
    budget = "trials"
    """The key of `[audit]` that says how much is measured."""
    replays = False
    """Whether trials start from the training run's saved states."""
    from_start = False
    """Whether each trial is a run of its own."""

    def defaults(self, scenario: Scenario) -> dict[str, Any]:
        """Of `[audit]`."""
        trains = self.from_start or scenario.record_level or scenario.flower.in_use
        last = scenario.training.rounds
        defaults = {"rounds": [min(_USUAL_ROUND, last)], "trials": _TRAINED_TRIALS if trains else _TRIALS}
        if scenario.canary.text is not None:
            spread = {1 + round(place * (last - 1) / (_TEXT_ROUNDS - 1)) for place in range(_TEXT_ROUNDS)}
            defaults |= {"rounds": sorted(spread), "attacks": _TEXT_ATTACKS}
        return defaults | ({"rounds": "all"} if scenario.sampled else {})

    def needs_calibration(self, scenario: Scenario) -> bool:
        fitted = (scenario.flower.in_use and not scenario.audits_own_records) or scenario.hides_server_state
        return fitted or scenario.audit.estimator == "clopper-pearson" or any(v.fitted for v in scenario.views.values())

    def insertions(self, scenario: Scenario) -> list[Insertion] | None:
        """None where the audit is to choose one round."""
        rounds, stated = scenario.audited_rounds, scenario.audit.rounds
        if scenario.sampled or stated == "uniform":
            return [Insertion(rounds, "sampled" if scenario.sampled else "uniform")]
        return None if stated == "auto" else [Insertion((round_,)) for round_ in rounds]

    def problems(self, scenario: Scenario) -> Iterator[Problem]:
        yield from ()

    def scope(self, scenario: Scenario, claim: Claim) -> Iterator[str]:
        """What its bound is about."""
        if scenario.sampled:
            yield f"The canary is sampled like any {claim.unit} in real runs, so this bounds the whole run's ε."
        elif claim.covers == "round":
            source = "It is measured on replays from one training run. " * self.replays
            yield (
                f"A round's bound is for a {claim.unit} that is certainly in that round and in no other. {source}"
                "It does not bound the whole run's ε, which may count on sampling and be lower."
            )


class Replay(Game):
    sentence = "Each trial replays rounds from the saved states of one training run, with or without the canary."
    replays = True

    def defaults(self, scenario: Scenario) -> dict[str, Any]:
        defaults, audit, canary = super().defaults(scenario), scenario.audit, scenario.canary
        worst_case = (canary.kind == "update" or not canary.states("kind")) and canary.client is None
        attacks = audit.attacks
        if not audit.states("attacks") and (worst_case or canary.text is not None):
            attacks = [*defaults.get("attacks", attacks), "aimed"]
        # Under `replace`, pairs reach half the sensitivity, and independent trials are the tighter.
        if "aimed" in attacks and not scenario.replaces:
            defaults["trials"] = min(
                defaults["trials"], _APP_TRIALS if scenario.flower.in_use else _TRIALS_BESIDE_PAIRS
            )
        return defaults | {"attacks": attacks}

    def problems(self, scenario: Scenario) -> Iterator[Problem]:
        if scenario.audit.rounds == "uniform" and not scenario.sampled:
            yield Problem("audit.rounds", '"uniform" needs whole runs. Set audit.game = "full".', ("audit.game",))
        for name, view in scenario.views.items():
            if not view.knows_round:
                message = f'"{name}" looks at a whole run, and a replay starts at τ. Set audit.game = "full".'
                yield Problem("audit.attacks", message, ("audit.game",))

    def scope(self, scenario: Scenario, claim: Claim) -> Iterator[str]:
        if not scenario.sampled:
            yield from super().scope(scenario, claim)
            return
        yield (
            "Every round is replayed from one training run and their evidence is added up. That tests the accountant's "
            'composition; to measure whole runs that train afresh, use audit.game = "full".'
        )


class Full(Game):
    sentence = "Each trial trains afresh, with or without the canary."
    from_start = True


class OneRun(Game):
    sentence = "One training run holds {canaries:,} canaries, each included on the toss of a coin."
    method = "one-run"
    budget = "canaries"

    def defaults(self, scenario: Scenario) -> dict[str, Any]:
        return {"rounds": "all"}

    def needs_calibration(self, scenario: Scenario) -> bool:
        return False

    def insertions(self, scenario: Scenario) -> list[Insertion]:
        return [Insertion(scenario.audited_rounds, "sampled" if scenario.sampled else "uniform")]

    def problems(self, scenario: Scenario) -> Iterator[Problem]:
        audit, canary = scenario.audit, scenario.canary
        if not scenario.mechanism.takes_extra_clients:
            yield Problem(
                "audit.game",
                f'"one-run" adds many clients to each round, which would change what "{scenario.privacy.mechanism}" '
                'does. Use "replay" or "full".',
            )
        if canary.kind not in ("update", "natural", "mislabelled"):
            yield Problem("canary.kind", '"one-run" takes "update", "natural" or "mislabelled" canaries.')
        elif canary.kind != "update" and scenario.replaces:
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


class Mean(Game):
    sentence = "Each trial releases a running mean of Gaussian batches, with or without the target."
    federated = False
    attacks = ("semi", "semi-max", "semi-unif", "final")

    def defaults(self, scenario: Scenario) -> dict[str, Any]:
        return super().defaults(scenario) | {"trials": _TRIALS}

    def problems(self, scenario: Scenario) -> Iterator[Problem]:
        audit = scenario.audit
        for name in audit.attacks:
            if name not in self.attacks:
                yield Problem("audit.attacks", f'"{name}" needs a model. The mean game has: {", ".join(self.attacks)}.')
        if audit.rounds == "auto":
            yield Problem("audit.rounds", "every round of the mean game leaks alike. Name one, like [1].")
        if scenario.sampled:
            yield Problem("canary.participation", 'the mean game inserts its target "once".')
        if audit.release_every != 1:
            yield Problem("audit.release_every", 'the mean game releases every mean; "final" sees the last alone.')
        if scenario.flower.in_use:
            yield Problem("audit.game", "the mean game runs no Flower code. Remove [flower].")

    def scope(self, scenario: Scenario, claim: Claim) -> Iterator[str]:
        yield from ()


_GAMES = {"replay": Replay(), "full": Full(), "one-run": OneRun(), "mean": Mean()}


def game_of(scenario: Scenario) -> Game:
    return _GAMES[scenario.audit.game]
