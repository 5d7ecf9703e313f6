"""Whether an app that imports Opacus trains with it."""

from fedsemi.apps.dpsgd.protocol import FirstTraining
from fedsemi.apps.inside.dpsgd.watch import Listener, Step, Watch


class FirstCall(Listener):
    def __init__(self) -> None:
        self._watch, self._steps = Watch(self), 0

    def stepping(self, step: Step) -> None:
        self._steps += 1

    def found(self, cohort: int) -> FirstTraining | None:
        values = sum(one.numel() for optimizer in self._watch.optimizers.values() for one in optimizer.params)
        return FirstTraining(self._steps, values, cohort) if self._watch.optimizers else None
