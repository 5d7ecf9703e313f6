"""What a log, which has no bar, shows of a slow step."""

import io
import re
import sys
import threading

import pytest

from fedsemi.runner.progress import Progress


@pytest.mark.parametrize(("total", "line"), [(4, r"25%, about \d+ s left"), (None, r"\d+ s so far")])
def test_a_slow_step_tells_how_far_it_is(monkeypatch, total, line):
    told = threading.Event()

    class Log(io.StringIO):
        def write(self, text):
            if re.search(line, text):
                told.set()
            return super().write(text)

    monkeypatch.setattr(sys, "stderr", Log())
    for wait in ("_FIRST_LINE_S", "_PLAIN_INTERVAL_S"):
        monkeypatch.setattr(f"fedsemi.runner.progress.{wait}", 0.01)
    with Progress(shown=True).stage("Training", total) as advance:
        advance(1)
        assert told.wait(30)
