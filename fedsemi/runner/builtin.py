"""The built-in subjects: the federated system that a scenario configures, and the running mean."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property

from fedsemi.audit.games.federated import FederatedGame
from fedsemi.audit.games.mean import MeanGame
from fedsemi.audit.study import Study
from fedsemi.simulator.claims import build_mechanism, claimed_guarantee, run_epsilon
from fedsemi.simulator.evaluation import starting_parameters
from fedsemi.simulator.mechanisms.base import Mechanism
from fedsemi.simulator.system import State, System
from fedsemi.results.folders import short_hash
from fedsemi.results.result import Training
from fedsemi.runner.folder import identity_of
from fedsemi.runner.inputs import Inputs
from fedsemi.runner.memory import checked_memory
from fedsemi.runner.subject import Description, Site
from fedsemi.simulator.checkpoints import Trunk
from fedsemi.scenario.defaults import abort_rate
from fedsemi.scenario.schema import Scenario
from fedsemi.scenario.unused import idle_notes


@dataclass(frozen=True)
class MeanSubject:
    description: Description

    def train(self, site: Site) -> MeanGame:
        return MeanGame(self.description.scenario)


@dataclass(frozen=True)
class BuiltinSubject:
    scenario: Scenario
    inputs: Inputs

    @cached_property
    def mechanism(self) -> Mechanism:
        return build_mechanism(self.scenario, self.inputs.raw_split.clients.sizes)

    @cached_property
    def description(self) -> Description:
        memory = checked_memory(self.scenario, self.inputs.fixed_bytes, self.inputs.model.size)
        mechanism = self.mechanism
        noise = None if self.scenario.privacy.mechanism == "none" else mechanism.noise_multiplier
        return Description(
            self.scenario,
            claimed_guarantee(mechanism),
            Training(epsilon=run_epsilon(mechanism), noise_multiplier=noise),
            self.inputs.fingerprints,
            self.inputs.facts | {"memory_bytes": memory},
            list(self._notes()),
            self.inputs.raw_split.notes,
        )

    def train(self, site: Site) -> FederatedGame:
        system = System.of(self.mechanism, self.inputs.model, self.inputs.split, site.device)
        trunk, rounds = Trunk(site.folder, system), self.scenario.training.rounds
        identity = identity_of(self.scenario, self.inputs.fingerprints)
        key = short_hash(
            {name: value for name, value in identity.items() if not name.startswith(("audit.", "canary."))}
        )
        if trunk.rounds_saved() <= rounds and key in site.trunks:
            trunk.copy_from(site.trunks[key], rounds)
        if trunk.rounds_saved() <= rounds:
            self._train_trunk(system, trunk, site)
        site.trunks[key] = site.folder
        threads = 1 if system.model.stochastic else site.threads
        return FederatedGame(
            Study(system, self.inputs.split, trunk.state_after, threads, self.scenario.weighs_every_round)
        )

    def _train_trunk(self, system: System, trunk: Trunk, site: Site) -> None:
        rounds = self.scenario.training.rounds
        with site.progress.stage(f"Training {rounds} rounds through Flower", rounds) as advance:
            # Not at the top: a run whose trunk is stored needs no Flower.
            from fedsemi.simulator.flower.strategy import train_trunk

            def on_round(state: State) -> None:
                trunk.save(state)
                advance(1)

            if not trunk.rounds_saved():
                trunk.save(system.initial_state(starting_parameters(system, self.inputs.split.reference)))
            state = trunk.state_after(trunk.rounds_saved() - 1)
            advance(state.round)
            train_trunk(system, state, rounds, on_round)

    def _notes(self) -> Iterator[str]:
        scenario = self.scenario
        if scenario.privacy.mechanism == "distributed" and (aborted := abort_rate(scenario)) > 0.05:
            yield f"{aborted:.0%} of rounds have too few replies and are aborted. That lowers accuracy and the bound."
        yield from idle_notes(scenario)
        spans = scenario.audit.horizon not in (1, "auto") or scenario.audit.release_every > 1
        if scenario.audit.game == "replay" and (spans or scenario.privacy.mechanism == "ftrl" or scenario.sampled):
            yield "In every replayed round, the clients' updates are those made from the trunk's model of that round."
