"""One of the data's own clients, with the rows that it holds."""

from collections.abc import Sequence
from dataclasses import dataclass

from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.canary import Canary, Candidates
from fedsemi.core.shards import Shards


@dataclass(frozen=True, eq=False)
class OwnClient(Canary):
    shards: Shards
    position: int

    def draw(self, auditor: Auditor, candidates: Candidates, rounds: Sequence[int]) -> Contribution:
        return Contribution(data=self.shards.only(self.position), client=self.position)
