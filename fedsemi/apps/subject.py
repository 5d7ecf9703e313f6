"""A user's Flower code as the subject: reading its claim, and running it once."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from safetensors.numpy import save

from fedsemi.apps import reads
from fedsemi.apps.paused_runs import PausedRuns
from fedsemi.apps.process import Root
from fedsemi.apps.protocol import (
    Ask,
    Code,
    Federation,
    Inspect,
    Inspection,
    Install,
    Model,
    Released,
    StatedClaim,
    Survey,
    TooFewNodes,
    Train,
)
from fedsemi.apps.replays import App
from fedsemi.apps.run import AppRun, Attack
from fedsemi.core.errors import InputError
from fedsemi.core.files import write_atomically
from fedsemi.core.insertion import round_name
from fedsemi.core.subject import Description, Quality
from fedsemi.core.workspace import Workspace

# Of an app that waits for nodes and does not say for how many.
_MOST_NODES = 1000


class Clients(Protocol):
    """fedsemi's own, for a strategy that comes without."""

    @property
    def initial(self) -> Model: ...

    def answer(self, question: Ask) -> tuple[Model, dict[str, Any]]: ...

    def quality(self, model: Model, round_: int) -> Quality: ...


def inspected(
    root: Root, federation: Federation, seed: int, may_grow: bool, clients: Callable[[], Clients] | None, records: bool
) -> tuple[Inspection, int]:
    """With the number of nodes, which follows the app if it `may_grow`."""
    found = outcome(root, Inspect(federation, (seed, "run"), records), clients, lambda released: None)
    if isinstance(found, Inspection) and not (may_grow and found.nodes):
        return found, federation.nodes
    if may_grow and (nodes := found.nodes) and nodes != federation.nodes and nodes <= _MOST_NODES:
        return inspected(root, replace(federation, nodes=nodes), seed, isinstance(found, TooFewNodes), clients, records)
    if isinstance(found, Inspection):
        return found, federation.nodes
    raise too_few(found, federation)


@dataclass(frozen=True)
class AppSubject:
    root: Root
    code: Code
    federation: Federation
    rounds: int
    """That the app is expected to run."""
    attack: Attack
    description: Description
    clients: Callable[[torch.device], Clients] | None = None

    def train(self, workspace: Workspace) -> AppRun:
        """No state of the app can be stored, so a run that resumes trains again."""
        seed, clients = self.attack.setting.seed, self.clients(workspace.device) if self.clients else None
        federation = replace(self.federation, initial=clients.initial) if clients else self.federation
        qualities: dict[int, Quality] = {}
        with workspace.stage(f"Running {self.rounds} rounds of your Flower code", self.rounds + 1) as advance:

            def keep(released: Released) -> None:
                save_snapshot(workspace.folder, released)
                if clients:
                    qualities[released.round] = clients.quality(released.model, released.round)
                advance(released.round <= self.rounds)

            survey = outcome(self.root, Train(federation, (seed, "run")), (lambda: clients) if clients else None, keep)
        if not isinstance(survey, Survey):
            raise too_few(survey, federation)
        if self.description.claim.source == "app":
            _refuse_if_several(survey.claims)
        reads.store(workspace.folder, survey.reads, self.code.contents.folder)
        installed = Install(federation, replace(survey, reads={}))
        hosts = sorted(survey.weights, key=lambda one: (-survey.weights[one], -np.linalg.norm(survey.updates[one])))
        attack = replace(self.attack, setting=replace(self.attack.setting, hosts=hosts, updates=survey.updates))
        return AppRun(
            App(self.code, installed, seed, PausedRuns(self.root, installed)), self.description, attack, qualities
        )


def outcome(
    root: Root, request: object, clients: Callable[[], Clients] | None, keep: Callable[[Released], None]
) -> Any:
    line, where = root.fork(request), "its start, before round 1"
    try:
        while isinstance(answer := line.receive(where), Ask | Released):
            if isinstance(answer, Released):
                keep(answer)
                where = f"round {answer.round + 1}, or after its last"
            elif clients:
                line.send(clients().answer(answer))
        return answer
    finally:
        line.close()


def _refuse_if_several(claims: list[StatedClaim]) -> None:
    """A wrapper's claim and a mod's may stand side by side. Two of one kind leave it open which to test."""
    alike = (claim for claim in claims if (claim.epsilon is None) == (claims[0].epsilon is None))
    if len({(claim.noise_multiplier, claim.epsilon, claim.delta) for claim in alike}) > 1:
        raise InputError(
            "Your code changes its DP settings during the run, so no one claim can be read from it. State one: "
            "privacy.epsilon for the whole run, or as privacy.noise_multiplier the least that any round has."
        )


def too_few(found: TooFewNodes, federation: Federation) -> InputError:
    wanted = f" It wants {found.nodes}." if found.nodes else ""
    return InputError(
        f"data.clients: your code waits for more nodes than the {federation.nodes} that there are.{wanted} "
        "Raise data.clients, or lower the strategy's minimum of nodes."
    )


def save_snapshot(folder: Path, released: Released) -> None:
    content = save({name: np.array(values, order="C") for name, values in released.model.items()})
    write_atomically(folder / "snapshots" / f"{round_name(released.round)}.safetensors", content)
