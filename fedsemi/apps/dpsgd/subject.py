"""An app that trains with Opacus as the subject. Its real run may come before the audit's, to show its claim."""

import tempfile
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path

from fedsemi.apps import reads
from fedsemi.apps.dpsgd.protocol import Watched
from fedsemi.apps.dpsgd.run import RecordRun
from fedsemi.apps.paused_runs import PausedRuns
from fedsemi.apps.process import Root
from fedsemi.apps.protocol import Code, Federation, Install, Released, Survey, Train
from fedsemi.apps.replays import App
from fedsemi.apps.subject import outcome, save_snapshot, too_few
from fedsemi.core.errors import InputError
from fedsemi.core.files import write_atomically
from fedsemi.core.subject import Description
from fedsemi.core.workspace import Workspace

WITHOUT_OPACUS = (
    "A record-level audit replays the steps of an Opacus optimiser, which is how a canary becomes one record's "
    "gradient, and no client of your code takes such a step."
)


class RealRun:
    """It happens when it is first asked for."""

    def __init__(self, root: Root, code: Code, federation: Federation, seed: int) -> None:
        self.root, self.code, self.federation, self.seed = root, code, federation, seed
        self._snapshots = tempfile.TemporaryDirectory(prefix="fedsemi-snapshots-")

    @cached_property
    def survey(self) -> Survey:
        def keep(released: Released) -> None:
            save_snapshot(Path(self._snapshots.name), released)

        found = outcome(self.root, Train(self.federation, (self.seed, "run"), records=True), None, keep)
        if not isinstance(found, Survey):
            raise too_few(found, self.federation)
        return found

    @property
    def watched(self) -> Watched:
        watched = self.survey.watched
        if not watched or not watched.clients:
            raise InputError(
                f"privacy.unit: {WITHOUT_OPACUS} If it calls make_private, step the optimiser that this returns, and "
                'not the one that it was given. To audit whole clients, set privacy.unit = "client".'
            )
        return watched

    def move_snapshots(self, folder: Path) -> None:
        for path in sorted(Path(self._snapshots.name).rglob("*.safetensors")):
            write_atomically(folder / path.relative_to(self._snapshots.name), path.read_bytes())
        self._snapshots.cleanup()


@dataclass(frozen=True)
class RecordSubject:
    real: RealRun
    description: Description
    conditional: bool

    def train(self, workspace: Workspace) -> RecordRun:
        real = self.real
        with workspace.stage("Running your Flower code"):
            watched = real.watched
        real.move_snapshots(workspace.folder)
        reads.store(workspace.folder, real.survey.reads, real.code.contents.folder)
        installed = Install(real.federation, replace(real.survey, reads={}))
        app = App(real.code, installed, real.seed, PausedRuns(real.root, installed))
        return RecordRun(app, watched, self.description.claim, self.conditional, workspace)
