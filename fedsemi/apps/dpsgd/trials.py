"""Independent trials on global models, with a real record as the canary."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from fedsemi.apps.dpsgd.protocol import FirstTraining, RealRecord
from fedsemi.apps.protocol import Way
from fedsemi.apps.replays import App, AppRound
from fedsemi.core.rng import Rng
from fedsemi.diagnosis.horizon import Horizon
from fedsemi.diagnosis.noise import unit
from fedsemi.diagnosis.replayed import Sending, Vector

# A trial trains every client of a round, on batches of two rows. All trials get so many such steps, where starting a
# client counts as twenty: about a third of the time of 3,000 steps on full batches.
_STEPS, _START_STEPS = 3000, 20
# With a model of no more values than this, steps are so quick that the least trials may take four times as many.
_FEW_VALUES, _QUICKER = 10_000, 4
_MOST_TRIALS, LEAST_TRIALS = 64, 8
BLOCK = 4


def affordable_trials(first: FirstTraining, rounds: int) -> int:
    """For each side. On top of their steps they get about the time of one run."""
    trials = _STEPS / (2 * first.cohort * (first.steps + _START_STEPS))
    least = min(_QUICKER * trials + rounds, LEAST_TRIALS) if first.values <= _FEW_VALUES else 0
    return int(np.clip(trials + rounds, least, _MOST_TRIALS))


@dataclass(frozen=True, eq=False)
class RecordTrials:
    replayed: AppRound
    host: int
    rate: float
    """At which the record's client has a seat."""
    direction: Vector

    @classmethod
    def of(cls, app: App, round_: int, host: int, index: int, cut: bool, rate: float) -> "RecordTrials":
        """Code may need what earlier rounds left outside `context.state`, or whole batches."""
        sendings = [(Sending(host), 0)]
        for live, is_cut in dict.fromkeys([(False, cut), (True, cut), (True, False)]):
            way = Way(live=live, sends_weights=app.survey.sends_weights, record=RealRecord(index, "always", is_cut))
            always = AppRound(app, round_, 1, way)
            if not (present := always.play(sendings)[0]).failure:
                break
        absent = _with(always, "absent").settled(Sending(host), 1)
        direction = np.nan_to_num(present.steps - replace(absent, fresh=False).play(sendings)[0].steps)[0]
        return cls(absent, host, rate, unit(direction) if direction.any() else direction)

    @property
    def is_noised(self) -> bool:
        """Whether a round in which no record has a gradient still moves the model at random."""
        one, other = self.replayed.play([(Sending(self.host), stream) for stream in (1, 2)])
        return not np.allclose(one.steps, other.steps, 0, 4 * self.replayed.rounding)

    def batch_size(self, device_type: str) -> int:
        return BLOCK

    def run(self, present: bool, trials: int, rng: Rng) -> dict[str, Tensor]:
        seated = ((rng.child("seats").uniform(trials) < self.rate) & present).cpu()
        scores = torch.zeros(trials, dtype=torch.float64)
        for presence, chosen in (("sampled", seated), ("absent", ~seated)):
            if count := int(chosen.sum()):
                replayed = _with(self.replayed, presence)  # type: ignore[arg-type]
                steps = replayed.counted([Sending(self.host)] * count, 1, Horizon(), rng.child(presence))
                scores[chosen] = steps[:, 0].double().nan_to_num(0, 0, 0) @ torch.from_numpy(self.direction).double()
        # With a seed that is set within the round, every trial may give one score.
        return {"semi": scores + 1e-3 * self.replayed.rounding * rng.child("ties").uniform(trials).cpu()}


def _with(replayed: AppRound, presence: Literal["absent", "sampled"]) -> AppRound:
    assert replayed.way.record is not None
    return replace(replayed, way=replace(replayed.way, record=replace(replayed.way.record, presence=presence)))
