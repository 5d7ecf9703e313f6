"""One run of the app: where its rounds begin, what it releases, and the Grid through which it reaches its clients."""

import time
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

from flwr.app import Context, Message, MessageType, RecordDict
from flwr.clientapp.typing import ClientAppCallable
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedsemi.apps.inside import streams
from fedsemi.apps.inside.records import arrays_of, copied_message, record_in, same_model, shapes_of
from fedsemi.apps.protocol import Federation, Model, Name
from fedsemi.core.errors import AuditError
from fedsemi.core.seeds import numpy_rng

RUN_ID = SERVER_NODE = 1
_FIRST_NODE = 2
# Code that waits for nodes looks again and again, and sends nothing.
_POLL_S, _MOST_POLLS = 0.09, 30
# Every reply is there at once, so code that keeps pulling waits for a client that sent none.
_MOST_PULLS = 1000
# Plays rounds on a copy of the strategy, given what the copy shares with the original.
Rehearsal = Callable[[dict[int, Any]], None]


def trains(kind: str) -> bool:
    return kind.partition(".")[0] == MessageType.TRAIN


class Role:
    """What a process does with the run that it holds."""

    def round_begins(self, rehearsal: Rehearsal | None) -> None:
        """Where a paused run forks."""

    def cohort_drawn(self, partitions: Sequence[int]) -> None:
        pass

    def playing(self, partition: int, kind: str) -> int | None:
        """The partition that answers for this one's node. None is no answer."""
        return partition

    def called(self, client: Callable[[], Message], context: Context) -> Message:
        """Around a client's mods. Each call of `client` has the same message and the same global streams."""
        return client()

    def reply(self, message: Message, context: Context, function: ClientAppCallable) -> Message:
        """In place of a client's function, inside its mods."""
        raise NotImplementedError

    def answered(self, reply: Message) -> None:
        pass

    def metric(self, name: str, value: Any) -> None:
        pass

    def released(self) -> None:
        """`Session.model` is now the model after `Session.round`."""

    def other_model_sent(self, model: Model) -> None:
        """For evaluation, in a loop of Flower's."""

    def ended(self) -> NoReturn:
        raise NotImplementedError

    def failed(self, error: BaseException, where: str) -> NoReturn:
        raise NotImplementedError

    def waits(self, nodes: int | None) -> NoReturn:
        """The server wants more nodes than there are."""
        raise NotImplementedError


class Session(Grid):
    """Flower's own loops tell it of their rounds. In any other loop it finds them from the messages."""

    role: Role
    client: ClientAppCallable

    def __init__(self, federation: Federation, name: Name, looped: bool = True) -> None:
        self.federation, self.name, self.client_name = federation, name, name
        self.heeds_loops, self.in_loop = looped, False
        self.looped = looped
        """Until a model is sent that no loop of Flower's aggregated."""
        self.planned: int | None = None
        self.strategy: Any = None
        self.round, self.unreleased = 0, False
        self.model: Model = {}
        self.trained: set[int] = set()
        self.states: dict[int, RecordDict] = {}
        self.client_streams: streams.States | None = None
        """What each call of a client starts from, in place of a stream of its own."""
        self._calls = self._polls = self._pulls = self._pushed = 0
        self._polled_at = 0.0
        self._replies: dict[str, Message] = {}
        self._run = Run.create_empty(RUN_ID)
        # A Message takes its sender from this private class, which Flower's own runtimes set.
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = RUN_ID, SERVER_NODE, 1

    def begin(self, model: Model, rehearsal: Rehearsal | None = None) -> None:
        if self.unreleased:
            self.release(model)
        if self.round == self.federation.rounds:
            self.role.ended()
        self.looped &= rehearsal is not None and (not self.round or same_model(model, self.model))
        self.model = model
        self.enter(self.round + 1)
        self.role.round_begins(rehearsal)

    def enter(self, round_: int) -> None:
        self.round, self.unreleased, self.trained, self._calls = round_, True, set(), 0

    def release(self, model: Model | None) -> None:
        """None leaves the model as it was."""
        self.model, self.unreleased = model or self.model, False
        self.role.released()

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        sent, self._polls = list(messages), 0
        if not sent:
            return []
        self._watch(sent[0])
        if training := [one for one in sent if trains(one.metadata.message_type)]:
            self.role.cohort_drawn(self.staying([one.metadata.dst_node_id for one in training]))
        server = streams.capture()
        try:
            return [reply for message in sent if (reply := self._answer(message))]
        finally:
            streams.restore(server)

    def partition_of(self, node: int) -> int:
        return node - _FIRST_NODE

    def staying(self, nodes: Sequence[int]) -> list[int]:
        """The partitions of those that do not drop out of this round."""
        rate, partitions = self.federation.dropout, map(self.partition_of, nodes)
        return [one for one in partitions if not rate or numpy_rng(*self.name, self.round, one).random() >= rate]

    def context(self, node: int, partition: int) -> Context:
        config = {"partition-id": partition, "num-partitions": self.federation.nodes}
        state = self.states[partition] if partition in self.states else RecordDict()
        return Context(RUN_ID, node, dict(config), state, dict(self.federation.run_config))

    def _watch(self, message: Message) -> None:
        training, node = trains(message.metadata.message_type), message.metadata.dst_node_id
        model = arrays_of(record_in(message.content, shapes_of(self.model) or None))
        if not model:
            return
        same = same_model(model, self.model)
        if self.in_loop:
            self.looped &= same or not training
            if not same and not training:
                self.role.other_model_sent(model)
        elif training and (not same or not self.unreleased or node in self.trained):
            self.begin(model)
        elif self.unreleased and not same:
            self.release(model)

    def _answer(self, message: Message) -> Message | None:
        node, kind = message.metadata.dst_node_id, message.metadata.message_type
        self._calls += 1
        if not 0 <= self.partition_of(node) < self.federation.nodes or (trains(kind) and not self.staying([node])):
            return None
        if trains(kind) and record_in(message.content):
            self.trained.add(node)
        if (partition := self.role.playing(self.partition_of(node), kind)) is None:
            return None
        context = self.context(node, partition)

        def client() -> Message:
            streams.reseed((*self.client_name, "client", self.round, self._calls))
            streams.restore(self.client_streams or {})
            return copied_message(self.client(copied_message(message), context))

        try:
            reply = self.role.called(client, context)
        except (Exception, SystemExit) as error:
            self.role.failed(error, f"the client of partition {partition}, in round {max(self.round, 1)}")
        if context.state:
            self.states[partition] = context.state
        self.role.answered(reply)
        return reply

    def get_node_ids(self) -> Iterable[int]:
        before, self._polled_at = self._polled_at, time.monotonic()
        waited = self._polled_at - before
        self._polls = self._polls + min(int(waited / _POLL_S), _MOST_POLLS // 3) if waited > _POLL_S else 0
        if self._polls > _MOST_POLLS:
            self.role.waits(None)
        return list(range(_FIRST_NODE, _FIRST_NODE + self.federation.nodes))

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        sent, self._pulls = list(messages), -self.federation.nodes
        for message in sent:
            self._pushed += 1
            vars(message.metadata)["_message_id"] = str(self._pushed)
        self._replies |= {reply.metadata.reply_to_message_id: reply for reply in self.send_and_receive(sent)}
        return [message.metadata.message_id for message in sent]

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        self._pulls += 1
        if self._pulls > _MOST_PULLS:
            self.role.failed(AuditError(f"Your code waits for a reply that never comes, in round {self.round}."), "")
        return [self._replies.pop(name) for name in list(message_ids) if name in self._replies]

    def create_message(
        self, content: RecordDict, message_type: str, dst_node_id: int, group_id: str, ttl: float | None = None
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run
