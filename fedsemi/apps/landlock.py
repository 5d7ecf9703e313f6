"""Linux's Landlock, with which a process gives up rights for itself and all that it starts."""

import ctypes
import os
import struct
import sys
from collections.abc import Iterable
from pathlib import Path

_CREATE_RULESET, _ADD_RULE, _RESTRICT_SELF = 444, 445, 446
_NO_NEW_PRIVILEGES = 38
# The first version that covers truncation and TCP, in Linux 6.7.
_LEAST_VERSION = 4
_WRITE_FILE, _TRUNCATE = 1 << 1, 1 << 14
# Writing, and the rights from removing a folder to truncating.
_CHANGE = _WRITE_FILE | (1 << 15) - (1 << 4)
_CONNECT = 1 << 1


def available() -> bool:
    return sys.platform == "linux" and _library().syscall(_CREATE_RULESET, None, 0, 1) >= _LEAST_VERSION


def write_only_in(paths: Iterable[Path]) -> None:
    ruleset = _ruleset(_CHANGE, 0)
    for path in filter(Path.exists, paths):
        beneath = os.open(path, os.O_PATH)
        rights = _CHANGE if path.is_dir() else _WRITE_FILE | _TRUNCATE
        _call(_ADD_RULE, ruleset, 1, struct.pack("=Qi", rights, beneath), 0)
        os.close(beneath)
    _restrict(ruleset)


def forbid_connections() -> None:
    _restrict(_ruleset(0, _CONNECT))


def _ruleset(files: int, network: int) -> int:
    return _call(_CREATE_RULESET, struct.pack("=QQ", files, network), ctypes.c_size_t(16), 0)


def _restrict(ruleset: int) -> None:
    _library().prctl(_NO_NEW_PRIVILEGES, *map(ctypes.c_ulong, (1, 0, 0, 0)))
    _call(_RESTRICT_SELF, ruleset, 0)
    os.close(ruleset)


def _call(*arguments: object) -> int:
    if (result := int(_library().syscall(*arguments))) < 0:
        raise OSError(ctypes.get_errno(), f"Landlock: {os.strerror(ctypes.get_errno())}")
    return result


def _library() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
