"""Progress for steps that are over at once with a small model, and take minutes with a large one."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext

from fedsemi.core.workspace import Advance

# From a title and a total, as `Workspace.stage` is.
Stage = Callable[[str, float], AbstractContextManager[Advance]]
# A step of two seconds is to be shown, and its estimate may be half the truth.
_LONG_SECONDS = 1.0


def unshown(title: str, total: float) -> AbstractContextManager[Advance]:
    return nullcontext(lambda steps: None)


def if_long(stage: Stage, title: str, total: float, seconds: float) -> AbstractContextManager[Advance]:
    return (stage if seconds > _LONG_SECONDS else unshown)(title, total)
