"""What a run found. `result.json` holds these fields."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple, Self
from zipfile import BadZipFile

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from fedsemi.core.claims import Covers, Sees
from fedsemi.core.errors import InputError
from fedsemi.core.insertion import round_name
from fedsemi.core.notes import Note
from fedsemi.core.records import Claim, ExposedClient, Finding, Record, TrainingSummary
from fedsemi.results.withheld import failure_note, old_note, without_metric_names
from fedsemi.scenario.load import read_draft, read_stored
from fedsemi.scenario.schema import Scenario
from fedsemi.stats.looks import Verdict

if TYPE_CHECKING:
    from pandas import DataFrame

FORMAT = 2
AIMED = "aimed"
REMAKE = "Repeat the command that made the run, which makes it again, or restore it."


class Row(Record):
    """One attack on one insertion round. Its bounds are pointwise."""

    round: int | None
    attack: str
    observer: Sees = "models"
    trials: int
    """For each side; under `aimed`, pairs."""
    composed_steps: int | None = None
    """Where its bound is composed from that of one step."""
    epsilon_lower: float
    epsilon_gaussian: float | None
    epsilon_ceiling: float | None
    auc: float | None = None
    auc_interval: tuple[float, float] | None = None
    """Two-sided, at the result's confidence, for this training run. Only independent trials have intervals."""
    tpr_at_fpr: dict[str, float | None] | None = None
    tpr_intervals: dict[str, tuple[float, float] | None] | None = None
    accuracy: float | None = None
    """Of the training run's model after this round."""
    perplexity: float | None = None
    """The same for a language model."""
    epsilon_predicted: float | None = None
    """The Gaussian reading that the canary's Mahalanobis distance predicts for `semi`."""
    tau_hit_rate: float | None = None


class ClientTable(NamedTuple):
    clients: NDArray[np.int64]
    """Their positions."""
    rounds: NDArray[np.int64]
    rows: NDArray[np.int64]
    skew: NDArray[np.float64]
    """The total variation between a client's labels and all clients'."""
    update_norm: NDArray[np.float64]
    """Clients × rounds, like the next."""
    epsilon_predicted: NDArray[np.float64]


class Private(Record):
    """A result's sentences, with what they quote of the data."""

    notes: list[Note] = []
    findings: list[Finding] = []
    errors: dict[str, Note] = {}
    """Of a sweep's failed cells, by their names."""
    client_names: list[str] = []
    """By position, with `canary.client`."""


class Timing(Record):
    total_s: float
    trials_s: float


class Outcome(Record):
    """What a command that audits returns."""

    as_html: ClassVar[Callable[[Any], str] | None] = None
    """The API lends it the report's page, which this package cannot import."""

    as_frame: ClassVar[Callable[[Any], Any]]
    """And the report's table."""

    def to_frame(self) -> "DataFrame":
        """A run's `rounds.csv`, or a sweep's `summary.csv`."""
        return Outcome.as_frame(self)

    def _repr_html_(self) -> str | None:
        return Outcome.as_html(self) if Outcome.as_html else None


class Result(Outcome):
    format: int = FORMAT
    verdict: Verdict
    doubt: str | None = None
    """Why the verdict is `inconclusive`."""
    exceeded: Literal["epsilon", "curve"] | None
    refutes: list[Covers] = []
    """Which ε is refuted: that claimed for one round, that for the whole run, or both."""
    p_value: float | None
    confidence: float
    epsilon_lower: float
    """The best row, corrected for having looked at every row."""
    epsilon_gaussian: float | None
    """The best Gaussian reading, corrected likewise."""
    claim: Claim
    training: TrainingSummary
    rows: list[Row]
    findings: list[Finding]
    notes: list[str]
    """What a reader must know to read the figures rightly."""
    stopped_early: bool
    predicted_by_round: dict[int, float] | None = None
    """Under `rounds = "auto"`, the predictions from which the round was chosen."""
    clients: list[ExposedClient] = []
    """With `canary.client`: the one that was audited, and under "all" those predicted to follow it."""
    timing: Timing
    versions: dict[str, str]
    show_data: bool | None = None
    """Whether this result and its report may quote the data. None if it was stored before there was a choice."""
    folder: Path = Field(exclude=True)
    private: Private | None = Field(default=None, exclude=True, repr=False)

    @property
    def scenario(self) -> Scenario:
        """The resolved scenario."""
        return read_scenario(self.folder)

    @property
    def scenario_to_pass_on(self) -> Scenario:
        """With a position in place of a client's name and without a secret sentence, unless the data may be shown."""
        scenario = self.scenario
        if self.show_data:
            return scenario
        withheld: dict[str, Any] = {"text": None}
        if scenario.canary.names_client:
            withheld["client"] = self.clients[0].position if self.clients else None
        return scenario.model_copy(update={"canary": scenario.canary.model_copy(update=withheld)})

    def worded(self, show_data: bool) -> Self:
        """With or without the data's own values in its notes and findings."""
        private = self.private
        if self.show_data is None:
            private = private or Private(notes=list(map(old_note, self.notes)), findings=self.findings)
        if private is None:
            return self
        notes = [note.worded(show_data) for note in private.notes]
        findings = [finding if show_data else without_metric_names(finding) for finding in private.findings]
        names = private.client_names if show_data else []
        clients = [one.model_copy(update={"name": names[one.position] if names else None}) for one in self.clients]
        return self.model_copy(
            update={
                "notes": notes,
                "findings": findings,
                "clients": clients,
                "show_data": show_data,
                "private": private,
            }
        )

    def to_pass_on(self) -> Self:
        return self.worded(False) if self.show_data is None else self

    def scores(self, row: Row | int = 0) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
        """The absent and the present scores of a row, given itself or its place in `rows`."""
        row = self.rows[row] if isinstance(row, int) else row
        if row.attack == AIMED:
            raise InputError(
                "An aimed row has pairs, which are no independent trials: a bound or an ROC from them would be wrong. "
                "Use certified_curve()."
            )
        with _opened(scores_path(self.folder, row.round)) as saved:
            return saved[f"{row.attack}.absent"][: row.trials], saved[f"{row.attack}.present"][: row.trials]

    def certified_curve(self, row: Row | int = -1) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
        """For an aimed row on one round: false-positive rates, and true-positive rates that a test reaches at them."""
        row = self.rows[row] if isinstance(row, int) else row
        if row.attack != AIMED or row.round is None:
            return None
        with _opened(scores_path(self.folder, row.round)) as saved:
            return saved[f"{AIMED}.fpr"], saved[f"{AIMED}.tpr"]

    def epsilon_by_round(self) -> tuple[NDArray[np.int64], NDArray[np.float64], NDArray[np.float64]] | None:
        """Some numbers of rounds, with the ε certified and the ε claimed (or NaN) for a run that ends there."""
        if self.training.epsilon_lower is None:
            return None
        with _opened(scores_path(self.folder, None)) as saved:
            return saved[f"{AIMED}.rounds"], saved[f"{AIMED}.certified"], saved[f"{AIMED}.claimed"]

    def client_table(self) -> ClientTable | None:
        """With `canary.client`, what is predicted of each client in each round."""
        if not self.clients:
            return None
        with _opened(scores_path(self.folder, self.rows[0].round)) as saved:
            return ClientTable(*(saved[f"clients.{name}"] for name in ClientTable._fields))

    def canary_images(self, round_: int | None) -> NDArray[np.float32] | None:
        """Some rows of that insertion's canary, as rows × channels × height × width, if it is made of images."""
        with _opened(scores_path(self.folder, round_)) as saved:
            return saved.get("canary")

    def claimed_curve(self) -> tuple[NDArray[np.float64], NDArray[np.float64]] | None:
        """False-positive rates, and the highest true-positive rates that the claim allows at them."""
        if self.claim.epsilon is None:
            return None
        with _opened(self.folder / "scores" / "claim.npz") as saved:
            return saved["fpr"], saved["tpr"]


class SweepCell(Record):
    name: str
    """The cell's run folder, within the sweep's."""
    settings: dict[str, Any]
    result: Result | None = Field(exclude=True)
    error: str | None = None


class SweepResult(Outcome):
    format: int = FORMAT
    verdict: Verdict | None
    """Corrected for the number of cells. None if a cell failed and none of the others is refuted."""
    p_value: float | None
    cells: list[SweepCell]
    timing: Timing
    show_data: bool | None = None
    """As in a `Result`."""
    folder: Path = Field(exclude=True)
    private: Private | None = Field(default=None, exclude=True, repr=False)

    def worded(self, show_data: bool) -> Self:
        """With or without the errors that may quote the data. The cells' results keep their own wording."""
        private = self.private
        if self.show_data is None:
            private = Private(errors={cell.name: failure_note(cell.error) for cell in self.cells if cell.error})
        errors = {name: note.worded(show_data) for name, note in private.errors.items()} if private else {}
        cells = [
            cell.model_copy(
                update={
                    "error": cell.error and errors.get(cell.name, cell.error),
                    "result": cell.result and cell.result.to_pass_on(),
                }
            )
            for cell in self.cells
        ]
        return self.model_copy(update={"cells": cells, "show_data": show_data, "private": private})

    def to_pass_on(self) -> Self:
        return self.worded(bool(self.show_data))

    @property
    def failed(self) -> list[SweepCell]:
        return [cell for cell in self.cells if cell.error]


class Plan(Record):
    """What `check` found out without training."""

    claim: Claim
    training: TrainingSummary
    facts: dict[str, Any]
    """What was understood of the data and the model."""
    work: dict[str, Any]
    notes: list[str]


class SweepPlan(Record):
    cells: dict[str, Plan]


class TraceRound(Record):
    """The step that ends in this round's model."""

    round: int
    file: str
    semi: float
    """In standard deviations of the reference records' scores."""
    loss: float
    loss_diff: float
    """How far the target's loss fell."""


class Trace(Record):
    target: int
    likeliest_round: int
    p_value: float
    """For "not trained on": the rank of the target's highest score among the reference records' highest."""
    reference_records: int
    rounds: list[TraceRound]
    notes: list[str]


def scores_path(folder: Path, round_: int | None) -> Path:
    return folder / "scores" / f"{round_name(round_)}.npz"


def read_scenario(folder: Path) -> Scenario:
    path = folder / "scenario.toml"
    try:
        # Cut short at a line's end, it would still be valid, with defaults for the rest. This key is written last.
        if path.is_file() and "device" in read_draft(path).values.get("compute", {}):
            return read_stored(path)
    except ValueError:
        pass
    raise InputError(f"{path} is missing or damaged. {REMAKE}")


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    try:
        with path.open("rb") as file, np.load(file) as saved:
            yield saved
    except (FileNotFoundError, BadZipFile, EOFError, ValueError, KeyError):
        raise InputError(f"{path} is missing or damaged. {REMAKE}") from None
