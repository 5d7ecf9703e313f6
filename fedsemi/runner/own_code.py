"""A user's own Flower code as the subject. `[privacy]` is the claim, and configures nothing."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors.numpy import save

from fedsemi.core.claims import Covers, Guarantee
from fedsemi.core.errors import InputError
from fedsemi.core.files import write_atomically
from fedsemi.core.insertion import round_name
from fedsemi.core.notes import Note
from fedsemi.core.records import Claim, TrainingSummary
from fedsemi.core.subject import Description, Quality
from fedsemi.core.workspace import Workspace
from fedsemi.flower.clients import OwnClients, record_of
from fedsemi.flower.deployment import running_users_code
from fedsemi.flower.game import OwnCodeGame
from fedsemi.flower.launch import code_fingerprint, launch
from fedsemi.flower.schedule import scanned_rounds
from fedsemi.flower.trunk import Start, run_trunk
from fedsemi.runner.inputs import InputCache
from fedsemi.runner.simulator import noiseless_simulator, resolved_for, with_inputs
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.checkpoints import is_whole
from fedsemi.simulator.evaluation import evaluate
from fedsemi.simulator.inputs import Inputs
from fedsemi.stats.accounting import EpsilonDelta, GaussianReleases

# Only for types: `fedsemi.flower` must turn telemetry off before Flower is imported.
if TYPE_CHECKING:
    from flwr.app import ArrayRecord


def own_code_subject(scenario: Scenario, origin: str, cache: InputCache) -> "OwnCodeSubject":
    """Runs the code as far as `Strategy.start`, so that what cannot be audited is refused before any training."""
    inputs, arrays = None, None
    if scenario.flower.app:
        resolved = resolved_for(scenario, origin, None)
    else:
        resolved, inputs = with_inputs(scenario, origin, cache)
        model = inputs.model
        arrays = record_of(model, model.parameters_of(model.module)[None])
    with running_users_code(shown=True):
        launched = launch(resolved, arrays, (scenario.seed, "trunk"))
        start = Start.first(launched)
    if scenario.flower.app:
        training = scenario.training.with_defaults(rounds=launched.rounds)
        resolved = resolved_for(scenario.model_copy(update={"training": training}), origin, None)
    facts = (inputs.facts if inputs else {"clients": resolved.data.clients, "parameters": start.layout.size}) | {
        "strategy": type(launched.program.strategy).__name__
    }
    return OwnCodeSubject(resolved, inputs, facts, len(start.checkpoint.pickled))


def stated_guarantee(scenario: Scenario) -> tuple[Guarantee | None, Covers]:
    """A noise multiplier claims one Gaussian release in each round. A bare ε claims only its line."""
    privacy = scenario.privacy
    if privacy.epsilon is not None:
        return EpsilonDelta(privacy.epsilon, privacy.delta), privacy.covers
    if not scenario.mechanism.private or not privacy.noise_multiplier:
        return None, "round"
    return GaussianReleases(privacy.noise_multiplier, replace=scenario.replaces), "round"


@dataclass(frozen=True)
class OwnCodeSubject:
    scenario: Scenario
    inputs: Inputs | None
    """For fedsemi's clients. An app has its own."""
    facts: dict[str, Any]
    checkpoint_bytes: int

    @cached_property
    def description(self) -> Description:
        scenario, privacy, (guarantee, covers) = self.scenario, self.scenario.privacy, stated_guarantee(self.scenario)
        fingerprints = (self.inputs.fingerprints if self.inputs else {}) | {"Flower code": code_fingerprint(scenario)}
        training = TrainingSummary(noise_multiplier=privacy.noise_multiplier if guarantee else None)
        epsilon, curve = (guarantee.epsilon(privacy.delta), guarantee.curve()) if guarantee else (None, None)
        claim = Claim(epsilon=epsilon, delta=privacy.delta, unit="client", neighbours=privacy.neighbours, covers=covers)
        return Description(claim, curve, training, fingerprints, self.facts, list(map(Note, self._notes())))

    def train(self, workspace: Workspace) -> OwnCodeGame:
        scenario, rounds = self.scenario, self.scenario.training.rounds
        clients, arrays, weight = None, None, scenario.flower.weight
        qualities: dict[int, Quality] = {}
        if self.inputs:
            split = self.inputs.split
            simulator = noiseless_simulator(scenario, self.inputs)
            federation = simulator.federation(workspace.device)
            clients = OwnClients(federation.system, federation.clients)
            arrays = record_of(federation.system.model, simulator.initial_state(federation).parameters)
            if scenario.canary.kind == "update":
                weight = weight or int(split.clients.sizes.max())
        functions = clients.functions if clients else {}
        audited = set(scenario.audited_rounds)
        if scenario.audit.rounds == "auto":
            audited = scanned_rounds(rounds, self.checkpoint_bytes)

        with workspace.stage(f"Training {rounds} rounds of your Flower code", rounds + 1) as advance:

            def on_model(round_: int, record: "ArrayRecord") -> None:
                _save_snapshot(workspace, round_, record)
                if clients and round_ in (0, rounds, *audited):
                    with torch.no_grad():
                        parameters = clients.parameters_of(record)
                        qualities[round_] = evaluate(
                            clients.system, parameters, clients.shards, split.test, f"after round {round_}"
                        )
                advance(1)

            # A strategy cannot be stored, so a run that resumes trains its trunk again.
            with running_users_code(shown=True):
                name = (scenario.seed, "trunk")
                trunk = run_trunk(launch(scenario, arrays, name), functions, rounds, audited, name, on_model)

        def relaunch() -> Start:
            return Start.first(launch(scenario, arrays, (scenario.seed, "relaunch")))

        return OwnCodeGame(scenario, self.description, trunk, functions, weight, relaunch, qualities.get, workspace.say)

    def _notes(self) -> Iterator[str]:
        scenario = self.scenario
        if scenario.canary.kind == "natural":
            yield (
                "The canary is one of the clients' own partitions, which may leak less than the worst update."
                + " If your train function neither clips nor adds noise, set flower.privacy_outside_train = true."
                * bool(scenario.flower.app and not scenario.flower.privacy_outside_train)
            )
        if scenario.audit.horizon != 1:
            yield (
                "Where replays reuse honest training, the rounds after the canary's reuse its round's updates. "
                "Mods, sampling, aggregation and noise always run afresh."
            )
        if scenario.privacy.epsilon is not None and scenario.privacy.covers == "run":
            yield (
                "A claim on the whole run may count on sampling, so the auditing client has a seat only when your "
                'strategy samples it, in one replayed round. A claim on one round, privacy.covers = "round", is tested '
                "far harder."
            )


def _save_snapshot(workspace: Workspace, round_: int, record: "ArrayRecord") -> None:
    path = workspace.folder / "snapshots" / f"{round_name(round_)}.safetensors"
    content = save({name: np.array(array.numpy(), order="C") for name, array in record.items()})
    if is_whole(path) and path.read_bytes() != content and any(workspace.folder.glob("trials/*/*.npz")):
        raise InputError(
            f"{workspace.folder} cannot be resumed: your code gave another model after round {round_} than before, "
            "so new trials would not match the saved ones. It reads data that has changed, or has randomness that "
            "fedsemi cannot seed, such as os.urandom. Choose another --out."
        )
    write_atomically(path, content)
