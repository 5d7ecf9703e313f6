"""fedsemi's own clients, for a user's strategy that comes without any."""

from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from fedsemi.apps.protocol import Ask, Model
from fedsemi.core.rng import Rng
from fedsemi.core.subject import Quality
from fedsemi.models.model import Model as TorchModel
from fedsemi.runner.simulator import noiseless_simulator
from fedsemi.scenario.schema import Scenario
from fedsemi.simulator.evaluation import evaluate
from fedsemi.simulator.inputs import Inputs
from fedsemi.simulator.training import Federation


@dataclass(frozen=True)
class OwnClients:
    federation: Federation
    test_rows: Any
    initial: Model

    @classmethod
    def of(cls, scenario: Scenario, inputs: Inputs, device: torch.device) -> "OwnClients":
        simulator = noiseless_simulator(scenario, inputs)
        federation = simulator.federation(device)
        initial = arrays_of(federation.system.model, simulator.initial_state(federation).parameters)
        return cls(federation, inputs.split.test, initial)

    def answer(self, question: Ask) -> tuple[Model, dict[str, Any]]:
        system, shards, client = self.federation.system, self.federation.clients, question.partition
        parameters = self._parameters(question.model)
        rows = shards.rows[shards.offsets[client] : shards.offsets[client + 1]].cpu().numpy()
        with torch.no_grad():
            loss = evaluate(system, parameters, shards, rows, f"of client {client}").loss
        if not question.trains:
            return {}, {"eval_loss": loss, "num-examples": len(rows)}
        seat, rng = torch.tensor([client], device=system.device), Rng(system.device, question.seed, "own client")
        local = (
            system.local if question.proximal_mu is None else replace(system.local, proximal_mu=question.proximal_mu)
        )
        trained = parameters + local.updates(parameters, shards, seat, rng)
        return arrays_of(system.model, trained), {"train_loss": loss, "num-examples": len(rows)}

    @torch.no_grad()
    def quality(self, model: Model, round_: int) -> Quality:
        # The legacy API knows arrays by their places alone.
        named = model if self.initial.keys() <= model.keys() else dict(zip(self.initial, model.values(), strict=True))
        federation, where = self.federation, f"after round {round_}"
        return evaluate(federation.system, self._parameters(named), federation.clients, self.test_rows, where)

    def _parameters(self, model: Model) -> Tensor:
        system = self.federation.system
        tensors = {name: torch.tensor(model[name]) for name in self.initial}
        return system.model.flat(tensors).to(system.device, torch.float32)[None]


def arrays_of(model: TorchModel, parameters: Tensor) -> Model:
    return {name: tensor.detach().cpu().numpy() for name, tensor in model.named(parameters[0]).items()}
