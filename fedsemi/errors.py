"""The failures that fedsemi explains in words. Anything else is a bug and keeps its traceback."""


class InputError(ValueError):
    """The scenario, data or arguments cannot be used (exit status 2)."""


class AuditError(RuntimeError):
    """The audit started and could not finish (exit status 1)."""


class DivergedError(AuditError):
    """Training left the range of floating-point numbers."""

    @classmethod
    def at(cls, where: str) -> "DivergedError":
        return cls(
            f"Training diverged: {where} is no longer finite, so there is no bound to report. "
            "Lower training.learning_rate or server.learning_rate."
        )
