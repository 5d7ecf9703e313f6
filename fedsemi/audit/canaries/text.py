"""A secret sentence, for a language model."""

from collections.abc import Sequence

from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.canary import Canary, Candidates
from fedsemi.core.settings import Table
from fedsemi.core.shards import Shards


class Text(Canary):
    class Options(Table):
        text: str

    def draw(self, auditor: Auditor, candidates: Candidates, rounds: Sequence[int]) -> Contribution:
        """At record level it is one record. A client holds it in every row, so that all it leaks is the sentence's."""
        features, labels = auditor.tokenised(self.options.text)
        copies = features.new_zeros(auditor.canary_rows)
        return Contribution(data=Shards(features, labels, copies, copies.new_tensor([0, len(copies)])))
