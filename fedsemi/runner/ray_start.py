"""Starting or joining Ray. A Ray that is started here listens on, and connects to, loopback alone."""

import logging
import os
import site
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants

from fedsemi.errors import InputError

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
_EXIT_WAIT_S = 5


@contextmanager
def ray_session(address: str | None, cpus: int) -> Iterator[bool]:
    """Yields whether Ray was started here. A Ray that the caller started is used and left running."""
    if ray.is_initialized():
        yield False
    elif address and address != "local":
        try:
            with patch.dict(os.environ, _QUIET):
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
        except (ConnectionError, ValueError) as error:
            raise InputError(f"compute.address: no Ray cluster answers at {address}. {error}") from None
        try:
            yield False
        finally:
            ray.shutdown()
    else:
        with _local_ray(cpus):
            yield True


@contextmanager
def _local_ray(cpus: int) -> Iterator[None]:
    with ExitStack() as stack:
        # Ray asks cloud metadata addresses where it runs, whatever its settings, unless its HOME has this file.
        home = stack.enter_context(tempfile.TemporaryDirectory(prefix="fedsemi-ray-"))
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = _QUIET | {
            "HOME": home,
            "PYTHONUSERBASE": site.getuserbase(),
            ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
            "FEDSEMI_HOME": str(Path.home()),
        }
        # Ray read that variable when it was imported, which the caller may have done already.
        stack.enter_context(patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
        others, started = set(psutil.Process().children()), []
        try:
            with patch.dict(os.environ, environment):
                ray.init(
                    "local",
                    num_cpus=cpus,
                    include_dashboard=False,
                    logging_level=logging.ERROR,
                    log_to_driver=False,
                )
            started = [child for child in psutil.Process().children() if child not in others]
            yield
        finally:
            _stop(started)


def _stop(started: list[psutil.Process]) -> None:
    """`ray.shutdown` returns while its workers and agents are still exiting."""
    family = [
        member
        for child in started
        if child.is_running()
        for member in (child, *child.children(recursive=True))
    ]
    ray.shutdown()
    for process in family:
        try:
            process.kill()
        except psutil.NoSuchProcess:
            continue
    psutil.wait_procs([process for process in started if process.is_running()], timeout=_EXIT_WAIT_S)
