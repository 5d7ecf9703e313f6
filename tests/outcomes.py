"""What tests read off a run."""

import os
import re


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file() and path.name != ".lock"}


def kinds(result):
    return {finding.kind for finding in result.findings}


def tracing_imports():
    """An environment in which a process lists what it imports."""
    return os.environ | {"PYTHONPROFILEIMPORTTIME": "1"}


def imports(done):
    return set(re.findall(r"^import time:.*\| +(\w+)$", done.stderr, re.MULTILINE))
