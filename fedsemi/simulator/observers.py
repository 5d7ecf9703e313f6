"""For each kind of observer: the step that it sees, and how the canary takes part in what it sees."""

from dataclasses import replace
from functools import cached_property

import torch

from fedsemi.core.auditor import Contribution
from fedsemi.core.claims import Sees
from fedsemi.core.insertion import Insertion
from fedsemi.core.sampling import Cohort
from fedsemi.core.shards import Shards
from fedsemi.core.subject import Assessment, Participation, Rate, Step
from fedsemi.core.updates import Updates
from fedsemi.core.usercode import is_plugin
from fedsemi.simulator.batches import record_rates
from fedsemi.simulator.claims import run_claim
from fedsemi.simulator.honest import HonestClients, NullUpdates
from fedsemi.simulator.probed import MechanismRound, assess
from fedsemi.simulator.replay import RoundsReplay
from fedsemi.simulator.run import SimulatorRun
from fedsemi.simulator.steps import MessageStep, ModelsStep, OptimiserStep
from fedsemi.simulator.system import State, Streams

# With so many hits a measured rate's lower limit is within half a percent, in some tens of milliseconds.
_HITS = 500_000
# A cohort of fixed size may take a draw for every client, so its draws are limited too.
_MOST_VALUES = 2**24
# A plot's line needs no more than the accountant's coarse grid.
_ROUGHLY = 50.0
# Making a module and its optimiser ready costs about as much as two steps.
_SETUP_STEPS = 3


class ObservedRun(SimulatorRun):
    """The simulator's training run, with what aimed pairs need of it."""

    @cached_property
    def remembers_canary(self) -> bool:  # type: ignore[override]
        system = self.federation.system
        return any(system.keeps_secrets(self.state_after(round_)) for round_ in (0, 1, self.auditor.rounds))

    def step(self, round_: int, observer: Sees, returning: bool) -> Step:
        if not returning:
            self.auditor.law(round_)
        return {"models": self._models, "messages": self._messages, "steps": self._steps}[observer](round_, returning)

    def participation(self, observer: Sees) -> Participation:
        system, host = self.federation.system, int(self.unit.hosts[0])
        sampler, rng = system.sampler, system.rng("participation")
        rounds = [round_ for round_ in range(1, self.auditor.rounds + 1) if sampler.chance(host, round_) > 0]
        first = rounds[0] if rounds else 1
        # The clients that a round can draw are all drawn alike, so each of them is a draw.
        trials = max(min(_HITS // sampler.size, _MOST_VALUES // sampler.values_per_draw), 1)
        hits = int(sampler.draw(first, trials, rng).replied.sum())
        client = Participation(rounds, _rate(hits, trials * len(sampler.possible(first, rng.device))))
        if observer != "steps":
            return replace(client, seen=observer == "messages")
        schedule, rows = system.local.schedule, int(system.mechanism.client_rows[host])
        sizes = torch.full((max(_HITS // min(schedule.batch_size, rows), 1),), rows, device=rng.device)
        hits = int(rng.poisson_subsets(sizes, record_rates(sizes, schedule.batch_size))[1].sum())
        return replace(client, seen=True, steps=schedule.steps(rows), step_rate=_rate(hits, len(sizes) * rows))

    def assessment(self, refuted: bool, rounds: list[int], bound: float) -> Assessment | None:
        system = self.federation.system
        if not is_plugin(type(system.mechanism)):
            return None
        message, probed = system.mechanism.observers[0] == "messages", system.mechanism.unit == "client"
        starts = [self.state_after(round_ - 1) for round_ in rounds or [1]] if probed else []
        return assess([MechanismRound(system, start, self.trial_seconds(1), message) for start in starts], refuted)

    def whole_run(self, observer: Sees) -> Step | None:
        allowed = self.federation.system.mechanism.worst_turns()
        if not allowed or observer != "models" or self.unit.trains_in_replays:
            return None
        # A sampler that gives a client more turns than the claim allows for must be caught.
        turns = max(allowed, self.participation(observer).rounds, key=len)
        return self._in_rounds(Insertion(tuple(turns), "each"), returning=False)

    def claimed_epsilon(self, rounds: int) -> float | None:
        mechanism = self.federation.system.mechanism
        claim = run_claim(replace(mechanism, training=mechanism.training.model_copy(update={"rounds": rounds})))
        return claim.epsilon(mechanism.delta, _ROUGHLY) if claim else None

    def _models(self, round_: int, returning: bool) -> Step:
        return self._in_rounds(Insertion((round_,)), returning)

    def _in_rounds(self, insertion: Insertion, returning: bool) -> Step:
        auditor, system, round_ = self.auditor, self.federation.system, insertion.rounds[0]
        released = auditor.released(round_, auditor.last_round(insertion.rounds[-1], self.plan.horizon))
        weights: dict[int, float] = {}
        for turn in insertion.rounds:
            for window, steps in auditor.seen_windows(released, turn):
                for place, weight in steps.items():
                    weights[place] = weights.get(place, 0.0) + weight * window.weight(turn) / window.noise
        released = released[: max(weights) + 2]
        played = range(released[0] + 1, released[-1] + 1)
        # At record level the other clients' noise is part of every release, so they train.
        honest = {at: self.honest(at, insertion, len(played)) for at in played if self.unit.trains_in_replays}
        replay = replace(self._replay(round_, released, honest, returning), insertion=insertion)
        seconds = self._seconds(replay, len(played))
        # The optimiser's memory follows from the earlier models, but only if all were released.
        memory = replay.start.optimiser if auditor.release_every == 1 else {}
        step = ModelsStep(replay, self._length(round_), seconds, weights, memory)
        public = system.mechanism.correlated and not system.mechanism.secret_memory
        return step.centred(auditor.rng("centre")) if public else step

    def _messages(self, round_: int, returning: bool) -> Step:
        replay = self._replay(round_, [round_ - 1, round_], {}, returning)
        return MessageStep(replay, self._length(round_), self._seconds(replay, 1))

    def _steps(self, round_: int, returning: bool) -> Step:
        replay, local = self._replay(round_, [round_ - 1, round_], {}, returning), self.federation.system.local
        rows = int(self.federation.system.mechanism.client_rows[self.unit.hosts[0]])
        padding = Shards.single(*(part[:1].clone() for part in self.auditor.reference_rows()))
        seconds = self.costs.vector_seconds + local.trainer.step_seconds(0, True) * _SETUP_STEPS
        return OptimiserStep(replay, self._length(round_), seconds, padding, min(local.schedule.batch_size, rows))

    def _replay(
        self, round_: int, released: list[int], honest: dict[int, HonestClients], returning: bool
    ) -> RoundsReplay:
        null, (length, rows) = NullUpdates(self.federation.clients.sizes), self._worst_update(round_)
        honest = dict.fromkeys(range(released[0] + 1, released[-1] + 1), null) | honest
        # The absent world must not depend on the canary, so it sends a null update under `replace` too.
        zeros = torch.zeros(1, 1, device=self.auditor.device).expand(1, self.auditor.dimensions)
        absent = Contribution(update=zeros, rows=rows)
        replay = self.replay_with(Insertion((round_,)), absent, released, honest, replaces=False, from_start=False)
        auditing = replay.auditing

        def with_canary(state: State, cohort: Cohort, streams: Streams) -> list[Updates]:
            seated = cohort.replied.new_ones(len(cohort.replied))
            cohort, seat = auditing.certain_seat(cohort, seated, streams.sampling)
            other = streams.auditing.normal(*state.parameters[:1].shape)
            client = replace(auditing, canary=Contribution(update=other.mul_(length / other.norm())))
            return [
                null.updates(state, cohort, streams.honest),
                client.updates(state, seat, True, null, streams.auditing),
            ]

        return replace(replay, earlier=with_canary) if returning else replay

    def _length(self, round_: int) -> float:
        return self._worst_update(round_)[0]

    def _worst_update(self, round_: int) -> tuple[float, int]:
        return self.unit.worst_update(self.state_after(self.auditor.released(round_, round_)[0]).mechanism)

    def _seconds(self, replay: RoundsReplay, rounds: int) -> float:
        earlier = replay.start.round * replay.system.keeps_secrets(replay.start)
        return (rounds + earlier) * self.costs.vector_seconds + self.unit.trains_in_replays * self.costs.client_seconds


def _rate(hits: int, draws: int) -> Rate | None:
    return None if hits == draws else Rate(hits, draws)
