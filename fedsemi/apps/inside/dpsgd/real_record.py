"""Replays of a whole round in which one real record has its gradient, and all others none."""

import torch
from flwr.app import Context, Message
from flwr.clientapp.typing import ClientAppCallable
from torch import Tensor

from fedsemi.apps.dpsgd.protocol import RealRecord
from fedsemi.apps.inside.dpsgd.accountants import Accountants
from fedsemi.apps.inside.dpsgd.watch import Listener, Watch
from fedsemi.apps.inside.launch import Process
from fedsemi.apps.inside.replayer import Replayer
from fedsemi.apps.inside.replies import Client
from fedsemi.apps.inside.session import Session, trains
from fedsemi.apps.inside.stored_replies import StoredReplies
from fedsemi.apps.protocol import Install, Start

# Much code mistakes a batch of one row.
_CUT_ROWS = 2


class RecordReplayer(Replayer, Listener):
    """Every client trains in the replayed round. Before it, they do only if the start is `live`."""

    def __init__(
        self, process: Process, session: Session, installed: Install, stored: StoredReplies, start: Start
    ) -> None:
        super().__init__(process, session, installed, stored, start)
        assert installed.survey.watched
        self._watch = Watch(self)
        self._record: RealRecord | None = None
        self._holds = False
        Accountants(installed.survey.watched.answers)

    def reply(self, message: Message, context: Context, function: ClientAppCallable) -> Message:
        (sending, audited), progress = self._sending, self._progress
        client = Client(self.session, self._survey, self._stored, self._start.way, message, context, function)
        if not trains(message.metadata.message_type):
            return client.recalled(client.partition)
        if not (sending and audited and progress):
            return function(message, context) if self._start.way.live else client.recalled(client.partition)
        self._record = record = progress.job.way.record
        self._holds = bool(record and record.presence != "absent" and client.partition == sending.host)
        try:
            return function(message, context)
        finally:
            self._record = None
            self._watch.forget()

    def batch_for(self, indices: list[int]) -> list[int]:
        if not (record := self._record):
            return indices
        if self._holds and record.presence == "always":
            indices = [record.index, *indices[1:]]
        if not record.cut:
            return indices
        # Both worlds have the same rows, so that they draw the same randomness.
        own = [index for index in indices if index == record.index]
        return own + [index for index in indices if index != record.index][: max(_CUT_ROWS - len(own), 0)]

    def kept(self, indices: list[int]) -> Tensor | None:
        if not (record := self._record):
            return None
        return torch.tensor([float(self._holds and index == record.index) for index in indices])
