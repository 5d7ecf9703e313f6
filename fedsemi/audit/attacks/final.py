"""White-box membership inference on the last model alone, which takes the whole run as one step."""

from collections.abc import Sequence

import torch

from fedsemi.core.attack import Attack, Observer, Scorer


class Final(Attack):
    def prepare(self, observer: Observer, rounds: Sequence[int]) -> Scorer:
        auditor, last = observer.auditor, rounds[-1]
        reference = auditor.reference(last)
        update = sum(map(observer.canary_update, rounds), torch.zeros_like(reference.mean)) / len(rounds)
        if auditor.replaces and observer.canary.update is None:
            update -= reference.mean
        ratio = reference.pair(last, last).log_ratio(reference.law.canary_updates * update)
        centre, gain = auditor.model_after(last), reference.law.gain / auditor.server_rate
        return lambda seen: ratio((seen.values[-1] - centre).mul_(gain))[:, None]
