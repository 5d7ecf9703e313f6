"""The simulator as a subject: its claim, and its training run."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch

from fedsemi.core.errors import InputError
from fedsemi.core.mechanism import Mechanism
from fedsemi.core.notes import Note
from fedsemi.core.records import Claim, TrainingSummary
from fedsemi.core.shards import Shards
from fedsemi.core.subject import Description
from fedsemi.core.usercode import users_code_in
from fedsemi.core.workspace import Workspace
from fedsemi.simulator.checkpoints import Checkpoints
from fedsemi.simulator.claims import round_claim, run_claim
from fedsemi.simulator.evaluation import starting_parameters
from fedsemi.simulator.inputs import Inputs
from fedsemi.simulator.observers import ObservedRun
from fedsemi.simulator.run import AuditPlan, SimulatorRun
from fedsemi.simulator.settings import Server
from fedsemi.simulator.system import State, System
from fedsemi.simulator.training import Federation


@dataclass(frozen=True)
class Simulator:
    inputs: Inputs
    mechanism: Mechanism
    server: Server
    pretrain_epochs: int
    seed: int
    plan: AuditPlan
    training_key: str
    """A hash of all that the training run depends on."""
    facts: dict[str, Any]

    @cached_property
    def description(self) -> Description:
        mechanism, plan = self.mechanism, self.plan
        with users_code_in(mechanism):
            whole = run_claim(mechanism)
            tested = whole if plan.covers == "run" else round_claim(mechanism, plan.rounds)
            notes = mechanism.notes()
        if whole and not tested:
            raise InputError(
                "privacy.mechanism: it claims nothing for one round, which is what this audit would test. To test its "
                'claim on the whole run, set canary.participation = "sampled".'
            )
        claim = Claim(
            epsilon=tested.epsilon(mechanism.delta) if tested else None,
            delta=mechanism.delta,
            unit=mechanism.unit,
            neighbours="replace" if mechanism.replaces else "add-remove",
            covers=plan.covers,
            observer=mechanism.observers[0],
        )
        noise = mechanism.noise_multiplier if mechanism.private else None
        if plan.replays and (plan.spans_rounds or mechanism.correlated):
            notes.append("In every replayed round, the clients' updates are those made from the training run's model.")
        return Description(
            claim,
            tested.curve() if tested else None,
            TrainingSummary(epsilon=whole.epsilon(mechanism.delta) if whole else None, noise_multiplier=noise),
            self.inputs.fingerprints,
            self.inputs.facts | self.facts,
            [*map(Note, notes), *self.inputs.raw_split.notes],
        )

    def federation(self, device: torch.device) -> Federation:
        split = self.inputs.split
        table = Shards.single(*(torch.as_tensor(array, device=device) for array in (split.features, split.labels)))
        system = System.of(self.mechanism, self.inputs.model, self.server, self.seed, device)
        return Federation(system, table.dealt(split.clients.rows, split.clients.offsets))

    def initial_state(self, federation: Federation) -> State:
        system, public = federation.system, self.inputs.raw_split.reference
        return system.initial_state(starting_parameters(system, federation.clients, public, self.pretrain_epochs))

    def train(self, workspace: Workspace) -> SimulatorRun:
        federation, rounds = self.federation(workspace.device), self.mechanism.training.rounds
        saved = Checkpoints(workspace.folder, federation.system)
        if saved.rounds_saved() <= rounds and self.training_key in workspace.trained:
            saved.copy_from(workspace.trained[self.training_key], rounds)
        if saved.rounds_saved() <= rounds:
            self._train(federation, saved, workspace)
        workspace.trained[self.training_key] = workspace.folder
        threads = 1 if federation.system.model.stochastic else workspace.threads
        return ObservedRun(federation, self.inputs.split, saved.state_after, self.plan, threads)

    def _train(self, federation: Federation, saved: Checkpoints, workspace: Workspace) -> None:
        rounds = self.mechanism.training.rounds
        with workspace.stage(f"Training {rounds} rounds", rounds) as advance:

            def on_round(state: State) -> None:
                saved.save(state)
                advance(1)

            if not saved.rounds_saved():
                saved.save(self.initial_state(federation))
            state = saved.state_after(saved.rounds_saved() - 1)
            advance(state.round)
            federation.train(state, on_round)
