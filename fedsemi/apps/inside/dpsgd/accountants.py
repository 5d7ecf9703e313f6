"""The ε that the app works out with Opacus's accountants."""

import math
from collections.abc import Callable
from typing import Any

from opacus import PrivacyEngine, privacy_engine
from opacus.accountants import GaussianAccountant, PRVAccountant, RDPAccountant, utils

from fedsemi.apps.dpsgd.protocol import Reported
from fedsemi.apps.inside.loops import around

_ACCOUNTANTS = (GaussianAccountant, PRVAccountant, RDPAccountant)


class Accountants:
    """Before the app is imported, since it may import a function by name."""

    def __init__(self, answers: dict[str, Any], report: Callable[[Reported], None] = lambda reported: None) -> None:
        self._answers, self._report, self._depth = answers, report, 0
        self.rate: float | None = None
        """Of sampling, that an accountant was last told."""
        for kind in _ACCOUNTANTS:
            around(kind, "get_epsilon", self._epsilon)
            around(kind, "step", self._step)
        around(RDPAccountant, "get_privacy_spent", self._epsilon)
        around(PrivacyEngine, "get_epsilon", self._epsilon)
        for module in (utils, privacy_engine):
            around(module, "get_noise_multiplier", self._calibrate)

    def _step(self, original: Any, accountant: Any, /, **options: Any) -> Any:
        self.rate = float(options["sample_rate"])
        return original(accountant, **options)

    def _epsilon(self, original: Any, owner: Any, /, *arguments: Any, **options: Any) -> Any:
        accountant = owner.accountant if isinstance(owner, PrivacyEngine) else owner
        history = getattr(accountant, "history", [])
        question = repr((original.__qualname__, type(accountant), history, arguments, options))
        answer = self._answer(
            question if type(accountant) in _ACCOUNTANTS else None, lambda: original(owner, *arguments, **options)
        )
        if not self._depth and history:
            epsilon, delta = answer[0] if isinstance(answer, tuple) else answer, options.get("delta") or arguments[0]
            steps = sum(entry[-1] for entry in history)
            self._report(Reported(float(epsilon), float(delta), round(steps), is_target=False))
        return answer

    def _calibrate(self, original: Any, **options: Any) -> Any:
        noise = self._answer(repr(sorted(options.items())), lambda: original(**options))
        steps = options.get("steps") or math.ceil(options["epochs"] / options["sample_rate"] - 1e-6)
        self._report(Reported(float(options["target_epsilon"]), float(options["target_delta"]), steps, is_target=True))
        return noise

    def _answer(self, question: str | None, work_out: Callable[[], Any]) -> Any:
        """What Opacus asks itself on the way is neither kept nor reported."""
        if question in self._answers:
            return self._answers[question]
        self._depth += 1
        try:
            answer = work_out()
        finally:
            self._depth -= 1
        if question and not self._depth:
            self._answers[question] = answer
        return answer
