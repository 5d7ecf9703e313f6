"""The root process. It outlives all that it forks, and when fedsemi's end of its line closes, it ends them."""

import compileall
import ctypes
import gc
import os
import pickle
import shutil
import signal
import sys
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from pathlib import Path
from typing import Any, NoReturn

import psutil

from fedsemi.apps.inside import streams
from fedsemi.apps.inside.huge_pages import move_to_huge_pages
from fedsemi.apps.inside.launch import Process
from fedsemi.apps.inside.loading import import_installed, import_libraries
from fedsemi.apps.inside.records import speed_up_flower
from fedsemi.apps.inside.replayer import serve_starts
from fedsemi.apps.inside.session import Session
from fedsemi.apps.inside.training_run import Inspector, Trainer
from fedsemi.apps.protocol import Failure, Follow, Inspect, Install, Pause, PauseAtStep

_SET_CHILD_SUBREAPER = 36


def _serve(line: Connection, scratch: Path) -> NoReturn:
    code, installed = pickle.loads((scratch / "code").read_bytes()), None
    gc.disable()
    speed_up_flower()
    modules = import_libraries(code)
    process = Process(code, scratch, line, _frozen(None))
    grown = False
    while True:
        request = line.recv()
        if isinstance(request, Install):
            installed = request, pickle.loads(request.survey.stored)
            process.downloads = request.survey.downloads
            process.shared_copy = None if request.survey.writes else process.new_copy()
            if process.shared_copy:
                # Or every start of the app would compile them again.
                for module in modules:
                    compileall.compile_file(process.shared_copy.of(module), quiet=2)
        elif isinstance(request, list):
            import_installed(request, code)
            process.held, grown = _frozen(process.held), True
        else:
            if grown:
                move_to_huge_pages()
                grown = False
            with Connection(recv_handle(line)) as process.line:
                if not streams.fork():
                    line.close()
                    _child(process, request, installed)


def _frozen(known: streams.Held | None) -> streams.Held:
    """A collection in a fork would touch, and so copy, every page of the libraries' objects."""
    held = streams.Held(known)
    gc.freeze()
    return held


def _child(process: Process, request: Any, installed: Any) -> NoReturn:
    try:
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        if isinstance(request, Pause):
            serve_starts(process, installed[0], installed[1], request)
        if isinstance(request, Follow | PauseAtStep):
            from fedsemi.apps.inside.dpsgd.following import follow

            follow(process, installed[0], installed[1], request)
        gc.enable()
        process.shared_copy, process.downloads = None, {}
        process.enter()
        process.guard.note_reads()
        session = Session(request.federation, request.name)
        if isinstance(request, Inspect):
            # What the app prints is shown once, from its real run.
            process.guard.mute()
            Inspector(process, session, request.records)
        elif request.records:
            from fedsemi.apps.inside.dpsgd.real_run import WatchedTrainer

            WatchedTrainer(process, session)
        else:
            Trainer(process, session)
        process.run(session)
    except BaseException:
        process.leave(Failure(f"fedsemi failed in your code's process:\n{traceback.format_exc()}"))


def _end_all(scratch: Path) -> NoReturn:
    while children := psutil.Process().children(recursive=True):
        for child in children:
            with suppress(psutil.NoSuchProcess):
                child.kill()
        time.sleep(0.005)
    shutil.rmtree(scratch, ignore_errors=True)
    os._exit(0)


def main() -> NoReturn:
    line, scratch = Connection(int(sys.argv[1])), Path(sys.argv[2])
    del sys.argv[1:]
    if sys.platform == "linux":
        # So that a daemon which the app starts stays among this process's descendants.
        ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, lambda number, frame: _end_all(scratch))
    try:
        _serve(line, scratch)
    except (EOFError, ConnectionError):
        pass
    except BaseException:
        traceback.print_exc()
    _end_all(scratch)


main()
