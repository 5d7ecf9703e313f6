"""A Flower Grid whose nodes are calls in this process."""

import logging
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from flwr.app import Context, Message, RecordDict
from flwr.serverapp import Grid
from flwr.supercore.run import Run
from flwr.supercore.task_identity import TaskIdentity

from fedsemi.core.threads import in_threads

_RUN_ID = 1
SERVER_NODE = 1
_FIRST_NODE = 2


class InProcessGrid(Grid):
    def __init__(self, client_app: Callable[[Message, Context], Message], nodes: int, threads: int = 1) -> None:
        self._client_app, self._threads = client_app, threads
        self.node_ids = range(_FIRST_NODE, _FIRST_NODE + nodes)
        """In the order of their partitions."""
        self.contexts: dict[int, Context] = {}
        self._replies: dict[str, Message] = {}
        self._pushed = 0
        self._run = Run.create_empty(_RUN_ID)
        # A Message takes its sender from this private class, which Flower's own runtimes set.
        TaskIdentity.run_id, TaskIdentity.node_id, TaskIdentity.task_id = _RUN_ID, SERVER_NODE, 1

    @property
    def run(self) -> Run:
        return self._run

    def set_run(self, run: Run) -> None:
        self._run = run

    def create_message(
        self,
        content: RecordDict,
        message_type: str,
        dst_node_id: int,
        group_id: str,
        ttl: float | None = None,
    ) -> Message:
        return Message(content, dst_node_id, message_type, ttl=ttl, group_id=group_id)

    def get_node_ids(self) -> Iterable[int]:
        return self.node_ids

    def push_messages(self, messages: Iterable[Message]) -> Iterable[str]:
        replies = {str(self._pushed + place): reply for place, reply in enumerate(self.send_and_receive(messages))}
        self._pushed += len(replies)
        self._replies |= replies
        return list(replies)

    def pull_messages(self, message_ids: Iterable[str]) -> Iterable[Message]:
        return [self._replies.pop(name) for name in message_ids if name in self._replies]

    def send_and_receive(self, messages: Iterable[Message], *, timeout: float | None = None) -> Iterable[Message]:
        """Each node runs only as its reply is asked for, so that the replies are never held at once."""
        calls = [(message, self.context(message.metadata.dst_node_id)) for message in messages]
        return in_threads(lambda call: self._client_app(*call), calls, self._threads)

    def context(self, node: int) -> Context:
        if node not in self.contexts:
            self.contexts[node] = self.new_context(node)
        return self.contexts[node]

    def new_context(self, node: int) -> Context:
        config = {"partition-id": self.node_ids.index(node), "num-partitions": len(self.node_ids)}
        return Context(_RUN_ID, node, dict(config), RecordDict(), {})


@contextmanager
def quiet_flower() -> Iterator[None]:
    """Flower logs a dozen lines for each round."""
    logger = logging.getLogger("flwr")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        yield
    finally:
        logger.setLevel(level)
