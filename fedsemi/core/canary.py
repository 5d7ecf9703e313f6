"""The `Canary` interface: it draws what the auditing client brings."""

from collections.abc import Callable, Sequence

from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.part import Part
from fedsemi.core.shards import Shards

# An update this many times too long shows whether it is clipped.
OVERSIZE = 10
# So many mock clients, or at record level records, from rows that neither the training nor the attack uses.
Candidates = Callable[[int], Shards]


class Canary(Part):
    def draw(self, auditor: Auditor, candidates: Candidates, rounds: Sequence[int]) -> Contribution:
        """One contribution, to serve in each of these rounds. It is drawn before any trial."""
        raise NotImplementedError

    def clients(self, auditor: Auditor, candidates: Candidates, count: int) -> Shards | None:
        """For the `one-run` game, so many canaries made of data. None stands for random updates."""
        return None
