"""fedsemi's side of an app's processes. They are started anew, so they inherit no thread, device or generator."""

import os
import pickle
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import send_handle
from pathlib import Path
from typing import Any

import psutil

from fedsemi.apps import landlock
from fedsemi.apps.protocol import Code, Failure
from fedsemi.core.errors import AuditError, InputError

# An app is taken to hang when none of its processes has used the processor for this long.
PATIENCE_S = 120.0
_LOOKS = 8
_GRACE_S = 10
_ENVIRONMENT = {
    # A pool of threads does not survive a fork, and neither does CUDA.
    **{f"{library}_NUM_THREADS": "1" for library in ("OMP", "MKL", "OPENBLAS", "NUMEXPR", "RAYON")},
    "CUDA_VISIBLE_DEVICES": "",
    # The order of a set would otherwise differ between two processes.
    "PYTHONHASHSEED": "0",
    # Or each of the many processes would keep the memory of the largest round that it has played.
    "MALLOC_MMAP_THRESHOLD_": str(2**22),
    "MALLOC_TRIM_THRESHOLD_": str(2**24),
    "PYTHONDONTWRITEBYTECODE": "1",
    "WANDB_MODE": "disabled",
    "COMET_START_ONLINE": "0",
    "MPLBACKEND": "Agg",
}


class Ended(AuditError):
    """A process ended without an answer."""


def refuse_unless_possible(confined: bool) -> None:
    if not hasattr(os, "fork"):
        raise InputError(
            "Your own Flower code is replayed by forking its process, which this system cannot do. On Windows, run "
            "fedsemi under WSL."
        )
    if confined and not landlock.available():
        raise InputError(
            "This system cannot keep your code from changing files outside its scratch copy, or its replays from "
            "opening connections: that takes Landlock, in Linux 6.7 or later. An audit runs the code many times. To "
            "agree to that with only Python's own calls checked, add --set flower.unconfined=true."
        )


class Line:
    """To one of the app's processes, which ends when this is closed."""

    def __init__(self, connection: Connection, root: psutil.Process) -> None:
        self._connection, self._root = connection, root

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # The next `receive` reports it.
            self._connection.send(message)

    def fork(self, request: object) -> "Line":
        ours, theirs = socket.socketpair()
        with theirs, suppress(ConnectionError):
            self._connection.send(request)
            send_handle(self._connection, theirs.fileno(), 0)
        return Line(Connection(ours.detach()), self._root)

    def receive(self, where: str) -> Any:
        used, idle = None, 0
        while not self._connection.poll(PATIENCE_S / _LOOKS):
            before, used = used, self._processor_time()
            if (idle := (idle + 1) * (before == used)) >= _LOOKS:
                raise AuditError(f"Your code hangs in {where}: it has done no work for {PATIENCE_S:g} seconds.")
        try:
            answer = self._connection.recv()
        except (EOFError, ConnectionError):
            raise Ended(
                f"Your code's process ended in {where} with no exception. It called os._exit, crashed, or was "
                "killed, as for lack of memory."
            ) from None
        return raised(answer)

    def close(self) -> None:
        self._connection.close()

    def _processor_time(self) -> int:
        """In tenths of a second, so that a thread which only wakes now and then counts as idle."""
        total = 0.0
        with suppress(psutil.NoSuchProcess):
            for process in (self._root, *self._root.children(recursive=True)):
                with suppress(psutil.NoSuchProcess):
                    total += sum(process.cpu_times()[:4])
        return int(total * 10)


def raised(answer: Any) -> Any:
    if isinstance(answer, Failure):
        raise (InputError if answer.bad_input else AuditError)(answer.text)
    return answer


class Root:
    """It imports the app's libraries while its caller goes on."""

    def __init__(self, code: Code) -> None:
        refuse_unless_possible(code.confined)
        scratch, (ours, theirs) = Path(tempfile.mkdtemp(prefix="fedsemi-app-")).resolve(), socket.socketpair()
        # Not on the line, where it would make the caller wait.
        (scratch / "code").write_bytes(pickle.dumps(code))
        # The app's own modules come from its copy.
        paths = [str(Path(path).resolve()) for path in (str(Path(__file__).parents[2]), *sys.path)]
        others = [path for path in paths[1:] if path != str(code.contents.folder)]
        with theirs:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", "fedsemi.apps.inside", str(theirs.fileno()), str(scratch)],
                stdin=subprocess.DEVNULL,
                # Standard output is kept for the result.
                stdout=2,
                pass_fds=[theirs.fileno()],
                cwd=scratch,
                env=os.environ | _ENVIRONMENT | {"PYTHONPATH": os.pathsep.join([*others, paths[0]])},
                start_new_session=True,
            )
        connection = Connection(ours.detach())
        self._line, self._lock = Line(connection, psutil.Process(process.pid)), threading.Lock()
        self.close = weakref.finalize(self, _end, connection, process, scratch)

    def send(self, message: object) -> None:
        with self._lock:
            self._line.send(message)

    def fork(self, request: object) -> Line:
        with self._lock:
            return self._line.fork(request)


def _end(connection: Connection, process: subprocess.Popen[bytes], scratch: Path) -> None:
    """The root process ends the others itself, unless it has been killed."""
    connection.close()
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_GRACE_S)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
    shutil.rmtree(scratch, ignore_errors=True)
