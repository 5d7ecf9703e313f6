"""Starting the app in this process, and reporting how it ends."""

import logging
import os
import sys
import tempfile
from contextlib import suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

from fedsemi.apps.inside import loops, streams
from fedsemi.apps.inside.guard import STOPPED, Guard
from fedsemi.apps.inside.loading import App
from fedsemi.apps.inside.own_clients import OwnClients
from fedsemi.apps.inside.session import Role, Session
from fedsemi.apps.protocol import Ask, Code, Failure, TooFewNodes
from fedsemi.apps.scratch import Copy
from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.usercode import users_traceback


@dataclass
class Process:
    """What a process inherits from the root, and its own line to fedsemi."""

    code: Code
    scratch: Path
    line: Connection
    held: streams.Held
    """The generators of the libraries."""
    shared_copy: Copy | None = None
    """For an app that writes no file."""
    downloads: dict[Path, Path] = field(default_factory=dict)
    """What the real run fetched, which no replay could."""
    copy: Copy = field(init=False)
    guard: Guard = field(init=False)
    app: App = field(init=False)

    def new_copy(self) -> Copy:
        copy = self.code.contents.write(Path(tempfile.mkdtemp(prefix=f"{os.getpid()}-", dir=self.scratch)))
        for place, fetched in self.downloads.items():
            copy.of(place).parent.mkdir(parents=True, exist_ok=True)
            copy.of(place).symlink_to(fetched)
        return copy

    def enter(self) -> None:
        self.copy = self.shared_copy or self.new_copy()
        self.guard = Guard(self.code.contents, self.copy, self.code.confined)
        self.guard.enter()
        sys.path.insert(0, str(self.copy.folder))

    def run(self, session: Session, seeds_count: bool = False) -> NoReturn:
        """With `seeds_count`, a seed that a module sets on import reaches only the party that imports it."""
        self.guard.round = lambda: session.round
        self.app = App(self.code, session, OwnClients(session.federation.initial, self._ask))
        logging.getLogger("flwr").setLevel(logging.ERROR)
        loops.attach(session)
        self.held.reseed(session.name)
        streams.follow_seeds()
        streams.reseed(session.name)
        try:
            main = self.app.server()
            server = streams.capture()
            if seeds_count:
                self.app.forget()
                streams.reseed((*session.name, "clients"))
            session.client = self.app.client()
            session.client_streams = streams.capture() if seeds_count else None
            streams.restore(server)
            main()
        except (Exception, SystemExit) as error:
            if not isinstance(error, SystemExit) or error.code or session.unreleased or not session.round:
                where = f"round {session.round}" if session.round else "its start, before round 1"
                session.role.failed(error, where if session.unreleased or not session.round else f"{where}, at its end")
        session.role.ended()

    def leave(self, answer: object) -> NoReturn:
        """Without unwinding: the app may catch anything, and its exit handlers belong to a run that ends."""
        for stream in (sys.stdout, sys.stderr):
            with suppress(OSError, ValueError):
                stream.flush()
        with suppress(OSError):
            self.line.send(answer)
        os._exit(0)

    def failure(self, error: BaseException, where: str) -> Failure:
        if isinstance(error, InputError | AuditError):
            text = str(error)
        elif isinstance(error, ValueError) and "add hooks twice" in str(error):
            text = (
                f"In {where}, Opacus was given a model that it had already wrapped. The model outlives a call of "
                "your train function, as it does wherever one process serves several rounds or clients. Make the "
                "model anew in each call, or undo the wrapping at its end with to_standard_module()."
            )
        else:
            text = f"Your code failed in {where}:\n{users_traceback(error)}"
        return Failure(self.copy.in_users_terms(text), isinstance(error, InputError) and STOPPED not in text)

    def _ask(self, question: Ask) -> Any:
        self.line.send(question)
        return self.line.recv()


class Leaving(Role):
    """A role in which any failure ends the process."""

    def __init__(self, process: Process, session: Session) -> None:
        self.process, self.session, session.role = process, session, self

    def failed(self, error: BaseException, where: str) -> NoReturn:
        self.process.leave(self.process.failure(error, where))

    def waits(self, nodes: int | None) -> NoReturn:
        self.process.leave(TooFewNodes(nodes))
