"""The simulator as a subject: its claim, and its training run."""

from dataclasses import dataclass, replace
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
from fedsemi.simulator.checkpoints import Checkpoints, kept_rounds
from fedsemi.simulator.claims import round_claim, run_claim
from fedsemi.simulator.costs import Costs
from fedsemi.simulator.evaluation import starting_parameters
from fedsemi.simulator.inputs import Inputs
from fedsemi.simulator.observers import ObservedRun
from fedsemi.simulator.run import AuditPlan, SimulatorRun
from fedsemi.simulator.settings import Server, server_vectors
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
    costs: Costs
    notes: list[str]

    @property
    def state_bytes(self) -> int:
        return 4 * self.inputs.model.size * (1 + server_vectors(self.server, self.mechanism.correlated))

    @property
    def kept_rounds(self) -> list[int]:
        """Training a round again takes the clients' rows, to which no attack may have a path. So it gets all."""
        rounds = self.mechanism.training.rounds
        return kept_rounds(rounds, self.state_bytes) if self.plan.aimed_alone else list(range(rounds + 1))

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
        if (kept := len(self.kept_rounds) - 1) < mechanism.training.rounds:
            notes.append(
                f"To save disk space, {kept} of the {mechanism.training.rounds} rounds have a snapshot. The others are "
                "trained again where the audit needs them."
            )
        return Description(
            claim,
            tested.curve() if tested else None,
            TrainingSummary(epsilon=whole.epsilon(mechanism.delta) if whole else None, noise_multiplier=noise),
            self.inputs.fingerprints,
            self.inputs.facts | self.facts | {"disk_bytes": len(self.kept_rounds) * self.state_bytes},
            [*map(Note, (*notes, *self.notes)), *self.inputs.raw_split.notes],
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
        federation = replace(self.federation(workspace.device), threads=self.costs.training_threads(workspace.threads))
        rounds, kept = self.mechanism.training.rounds, self.kept_rounds
        key = f"{self.training_key} in {len(kept)} snapshots"

        def train_again(state: State, last: int) -> State:
            with workspace.stage(f"Training again up to round {last}", last - state.round) as advance:
                while state.round < last:
                    state = replace(federation, advance=advance).next_state(state)
            return state

        saved = Checkpoints(workspace.folder, federation.system, kept, train_again if len(kept) <= rounds else None)
        if saved.last_saved() != rounds and key in workspace.trained:
            saved.copy_from(workspace.trained[key])
        if saved.last_saved() != rounds:
            self._train(federation, saved, workspace)
        workspace.trained[key] = workspace.folder
        threads = 1 if federation.system.model.stochastic else workspace.threads
        return ObservedRun(federation, self.inputs, saved.state_after, self.plan, self.costs, threads, workspace.stage)

    def _train(self, federation: Federation, saved: Checkpoints, workspace: Workspace) -> None:
        rounds, done = self.mechanism.training.rounds, saved.last_saved()
        with workspace.stage(f"Training {rounds} rounds", rounds - (done or 0)) as advance:
            if done is None:
                saved.save(self.initial_state(federation))
            replace(federation, advance=advance).train(saved.state_after(done or 0), saved.save)
