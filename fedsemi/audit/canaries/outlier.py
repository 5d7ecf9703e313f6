"""The real candidate that stands out most."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.canary import Canary, Candidates

# 128 MiB of candidates' updates at a time.
_VALUES_AT_ONCE = 2**25


class Outlier(Canary):
    def draw(self, auditor: Auditor, candidates: Candidates, rounds: Sequence[int]) -> Contribution:
        shards = candidates(auditor.outlier_candidates)

        def distances(round_: int, members: Tensor) -> Tensor:
            updates = auditor.updates(auditor.model_before(round_), shards, members)
            return auditor.distances(updates.mul_(auditor.weights(round_, updates, shards.sizes[members])), round_)

        groups = shards.everyone.split(max(_VALUES_AT_ONCE // auditor.dimensions, 1))
        by_round = [torch.cat([distances(round_, group) for group in groups]) for round_ in rounds]
        return Contribution(data=shards.only(int(torch.stack(by_round).sum(0).argmax())))
