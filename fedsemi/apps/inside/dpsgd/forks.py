"""Work that must leave no trace in the app's process."""

import os
import socket
from collections.abc import Callable
from multiprocessing.connection import Connection

from fedsemi.apps.inside import streams
from fedsemi.core.errors import AuditError
from fedsemi.core.usercode import users_traceback


def in_fork[Answer](work: Callable[[], Answer]) -> Answer:
    ours, theirs = (Connection(end.detach()) for end in socket.socketpair())
    if not (pid := streams.fork()):
        try:
            theirs.send(work())
        except AuditError as error:
            theirs.send(error)
        except BaseException as error:
            theirs.send(AuditError(f"A replay of your optimiser or sampler failed:\n{users_traceback(error)}"))
        finally:
            os._exit(0)
    theirs.close()
    try:
        with ours:
            answer = ours.recv()
    except EOFError:
        raise AuditError("A replay of your optimiser or sampler was killed, as for lack of memory.") from None
    finally:
        os.waitpid(pid, 0)
    if isinstance(answer, AuditError):
        raise answer
    return answer
