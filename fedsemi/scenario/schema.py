"""The keys of a scenario. Defaults that follow their context are in `defaults`, cross-checks in `checks`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import Field

from fedsemi.audit.settings import Audit, CanarySettings
from fedsemi.core.claims import Covers
from fedsemi.core.mechanism import Mechanism
from fedsemi.core.settings import Table, Whole, auto_or_whole, dotted
from fedsemi.core.training import Training
from fedsemi.core.view import View
from fedsemi.data.settings import Data
from fedsemi.models.settings import ModelSettings
from fedsemi.scenario.catalog import PLUGIN_TABLES, mechanism_kind, view_of
from fedsemi.scenario.own_code import Flower
from fedsemi.simulator.settings import Mean, Privacy, Server


class Report(Table):
    """What `result.json` and the report hold. It never changes what is measured."""

    show_data: bool = False
    """Let them quote cells, categories and client names, and picture the canary, which may be real rows."""


class Compute(Table):
    """Where trials run. It never changes what is measured."""

    workers: Annotated[int | Literal["auto"], auto_or_whole(0, 10_000)] = "auto"
    """0: in this process. n: n Ray actors. `"auto"` starts Ray only where the work pays for its start."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`"auto"` takes a GPU where there is one."""
    address: str | None = None
    """An existing Ray cluster, as `host:port`, `ray://host:port` or `"auto"`. By default `RAY_ADDRESS`."""
    gpus_per_worker: Annotated[float, Field(ge=0.001, le=1)] | None = None
    """Each actor's share of a GPU. By default the GPUs are divided evenly."""


class Scenario(Table):
    """An audit: the system, the claim, the canary and the game."""

    seed: Annotated[Whole, Field(ge=0, lt=2**63)] = 0
    """All randomness derives from it."""
    base: str = "."
    """The folder from which paths and modules are looked up, relative to the scenario file."""
    data: Data = Data()
    model: ModelSettings = ModelSettings()
    training: Training = Training()
    server: Server = Server()
    privacy: Privacy = Privacy()
    canary: CanarySettings = CanarySettings()
    audit: Audit = Audit()
    mean: Mean = Mean()
    flower: Flower = Flower()
    sweep: dict[str, Any] = {}
    """A grid: each key, such as `"privacy.noise_multiplier"`, with a list of its values. Keys that move
    together share an axis: `"training.rounds, data.clients" = [[2, 2], [5, 5]]`."""
    report: Report = Report()
    compute: Compute = Compute()

    @property
    def base_folder(self) -> Path:
        return Path(self.base)

    @property
    def mechanism(self) -> type[Mechanism]:
        """For a plug-in, this runs its module."""
        return mechanism_kind(self.privacy.mechanism, self.base_folder)

    @property
    def views(self) -> dict[str, View]:
        """By attack. For a plug-in, this runs its module."""
        return {name: view_of(name, self.base_folder) for name in self.audit.attacks}

    @property
    def record_level(self) -> bool:
        return self.mechanism.unit == "record"

    @property
    def audits_own_records(self) -> bool:
        """Of a user's code, where the scenario says so or the code has shown it."""
        return self.flower.in_use and self.privacy.unit == "record"

    @property
    def states_claim(self) -> bool:
        """Of a scenario as it was written."""
        privacy = self.privacy
        return privacy.noise_multiplier is not None or privacy.epsilon is not None or not self.mechanism.private

    @property
    def replaces(self) -> bool:
        return self.privacy.neighbours == "replace"

    @property
    def sampled(self) -> bool:
        return self.canary.participation == "sampled"

    @property
    def covers(self) -> Covers:
        """A client that is certainly in one round gains nothing from sampling; one that is sampled risks them all."""
        return "run" if self.sampled else "round"

    @property
    def audited_rounds(self) -> tuple[int, ...]:
        """Those that the canary may be in."""
        stated = self.audit.rounds
        return tuple(stated if isinstance(stated, list) else range(1, self.training.rounds + 1))

    @property
    def weighs_every_round(self) -> bool:
        """Whether one trial's score rests on evidence about every round."""
        untold = not all(view.knows_round for view in self.views.values())
        return untold or self.sampled or self.audit.rounds == "uniform"

    @property
    def hides_server_state(self) -> bool:
        return self.server.hides_state(self.mechanism.correlated, self.audit.release_every)

    def as_dict(self) -> dict[str, Any]:
        """Every key that has a value, as TOML would hold it."""
        values = self.model_dump(exclude_none=True, warnings=False)
        for table in PLUGIN_TABLES:
            if not values[table]["options"]:
                del values[table]["options"]
        return values

    def settings(self) -> dict[str, Any]:
        """By dotted key, every value that can change what is measured."""
        unmeasured = ("base", "compute", "report", "sweep")
        return dotted(
            {name: value for name, value in self.as_dict().items() if name not in unmeasured},
            whole=("flower.run_config",),
        )
