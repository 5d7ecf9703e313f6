"""What mechanisms, attacks and canaries have in common, whether they are built in or plug-ins."""

from dataclasses import dataclass
from typing import Any, ClassVar

from fedsemi.core.settings import Table


@dataclass(frozen=True, eq=False)
class Part:
    Options: ClassVar[type[Table]] = Table
    """The part's own settings. A plug-in's are read from `options` in its table of the scenario."""

    options: Any
    """An instance of `Options`."""
