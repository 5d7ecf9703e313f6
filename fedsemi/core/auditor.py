"""What the auditor knows before any trial: the algorithm, the released models, and reference data of its own."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedsemi.core.errors import InputError
from fedsemi.core.insertion import released_rounds
from fedsemi.core.mechanism import Window
from fedsemi.core.reference import Reference
from fedsemi.core.releases import Releases, step_of
from fedsemi.core.rng import Rng
from fedsemi.core.shards import Shards

# By step, the noisy sum that the observer recovers.
StepSums = dict[int, Tensor]
# A coordinate with under this share of the mean variance has no noise. In eight draws, one with noise gets there
# once in 10⁷.
BARE = 0.01
# After so many rounds, the usual momentum of 0.9 has let out two thirds of what it took in.
_HIDDEN_STATE_HORIZON = 10


@dataclass(frozen=True)
class Contribution:
    """What the auditing client brings: an update sent as it is, or else data. At record level, one record's."""

    update: Tensor | None = None
    """1 × parameters. At record level, a negative per-example gradient."""
    data: Shards | None = None
    rows: int | None = None
    """Those that a client with an update reports. By default an ordinary client's."""
    client: int | None = None
    """Where the data is one of the run's own clients', its position. It then leaves the honest cohort."""


class Auditor:
    """Attacks and canaries are handed this, and it holds no client's rows. A subject overrides what it can tell."""

    seed: int
    device: torch.device
    dimensions: int
    """The trained parameters."""
    rounds: int
    release_every: int = 1
    replaces: bool = False
    """Whether an absent canary is replaced: by an honest update if it is data, else by its opposite."""
    server_rate: float = 1.0
    hides_state: bool = False
    """Whether the server carries something over that cannot be undone from the releases."""
    classes: int | None = None
    """None for a continuous label."""
    canary_rows: int = 1
    """The rows that an ordinary client has; at record level, 1."""
    outlier_candidates: int = 100
    cohort_size: int = 1
    sampling_rate: float = 1.0

    def rng(self, *name: str | int) -> Rng:
        return Rng(self.device, self.seed, *name)

    def released(self, first: int, last: int) -> list[int]:
        """The rounds after which a model is released, from the last before `first` to one that covers `last`."""
        return released_rounds(self.release_every, self.rounds, first, last)

    def model_after(self, round_: int) -> Tensor:
        """Of the training run, as 1 × parameters."""
        raise self._lacks("the training run's models")

    def model_before(self, round_: int) -> Tensor:
        """The last release before this round."""
        return self.model_after(self.released(round_, round_)[0])

    def clip_norm(self, round_: int) -> float:
        raise self._lacks("a clip norm")

    def bare_coordinates(self, round_: int) -> Tensor | None:
        """A mask of those that get no noise in this round, if some do and others do not."""
        return None

    def chance(self, round_: int, client: int | None = None) -> float:
        """The probability that this client, or else a sampled auditing client, takes part in this round."""
        return self.sampling_rate

    def windows(self, round_: int) -> list[Window]:
        return [Window(round_)]

    def last_round(self, round_: int, horizon: int | None) -> int:
        """The last that a replay of this round plays: by default, the last that tells anything about it."""
        if horizon is not None:
            return round_ + horizon - 1
        last = max(window.rounds[-1] for window in self.windows(round_))
        return max(last, round_ + self.hides_state * (_HIDDEN_STATE_HORIZON - 1))

    def seen_windows(self, released: Sequence[int], round_: int) -> list[tuple[Window, dict[int, float]]]:
        """The windows of this round that these releases show, each with the weight of each step in it."""

        def shown(window: Window) -> bool:
            if self.release_every == 1:
                return window.rounds[-1] <= released[-1]
            starts_at_a_release = (window.first - 1) % self.release_every == 0
            return starts_at_a_release and window.rounds[-1] in released and len(set(window.weights)) == 1

        before, after = released[step_of(released, round_) :][:2]
        whole_step = Window(before + 1, (1.0,) * (after - before), after - before)
        return [
            (window, {step_of(released, at): window.weight(at) for at in window.rounds if at > released[0]})
            for window in [*filter(shown, self.windows(round_))] or [whole_step]
        ]

    def dilution(self, weight: float) -> float:
        """See `Mechanism.dilution`."""
        return 1.0

    def sums(self, released: Sequence[int], steps: set[int], gain: float) -> Callable[[Releases], StepSums]:
        """From releases to the server's mean updates behind these steps, times `gain`."""
        factor = gain / self.server_rate
        return lambda seen: {step: (seen.values[step + 1] - seen.values[step]).mul_(factor) for step in steps}

    def reference(self, round_: int) -> Reference:
        raise self._lacks("reference data")

    def reference_rows(self) -> tuple[Tensor, Tensor]:
        """The features and labels of the reference share."""
        raise self._lacks("reference data")

    def tokenised(self, text: str) -> tuple[Tensor, Tensor]:
        """The features and label of one row that holds this text."""
        raise self._lacks("a language model")

    def clipped_update(self, canary: Contribution, round_: int) -> Callable[[Tensor], Tensor]:
        """From the models before this round to what the canary adds to the sum, at each or once for all."""
        raise self._lacks("the canary's update")

    def updates(self, models: Tensor, shards: Shards, members: Tensor) -> Tensor:
        """The unclipped update of each of these clients or records, from one model."""
        raise self._lacks("local training")

    def weights(self, round_: int, updates: Tensor, rows: Tensor) -> Tensor:
        """The factor with which each update enters this round's sum, as a column."""
        raise self._lacks("clipping")

    def differentiable_update(self, round_: int, labels: Tensor) -> Callable[[Tensor], Tensor]:
        """From one input to the clipped update of a client that holds `canary_rows` copies of it."""
        raise self._lacks("local training")

    def outputs(self, models: Tensor, features: Tensor) -> Tensor:
        """Models × rows × outputs."""
        raise self._lacks("the model")

    def losses(self, data: Shards) -> Callable[[Tensor], Tensor]:
        """From models to their losses on these rows, as models × rows."""
        raise self._lacks("the model")

    def canary_update(self, canary: Contribution, round_: int) -> Tensor:
        """What the canary adds to this round's sum, at the training run's model."""
        return self.clipped_update(canary, round_)(self.model_before(round_))

    def distances(self, updates: Tensor, round_: int) -> Tensor:
        """How far each clipped update stands out of this round's sum, as a squared Mahalanobis distance."""
        reference = self.reference(round_)
        return reference.pair().distance(updates - reference.mean if self.replaces else updates)

    def _lacks(self, what: str) -> InputError:
        return InputError(f"This attack or canary needs {what}, which the auditor of this subject does not have.")
