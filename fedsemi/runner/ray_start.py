"""Starting or joining Ray. A Ray that is started here listens on, and connects to, loopback alone."""

import logging
import os
import secrets
import site
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from unittest.mock import patch

import psutil
import ray
from ray._private import ray_constants
from ray._raylet import AuthenticationTokenLoader  # type: ignore[attr-defined]

from fedsemi.core.errors import AuditError, InputError

_QUIET = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO": "0"}
# Killed processes are gone at once, unless the machine is very busy.
_EXIT_WAIT_S = 5


@contextmanager
def ray_session(address: str | None, cpus: int) -> Iterator[bool]:
    """Yields whether Ray was started here. A Ray that the caller started is used and left running."""
    if ray.is_initialized():
        yield False
    elif address and address != "local":
        try:
            with patch.dict(os.environ, _QUIET), _in_this_environment():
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
def quiet_environment(home: str) -> Iterator[None]:
    """For Ray's own processes to inherit. `home` is a scratch folder that outlives them."""
    # Whatever its settings, Ray asks cloud metadata addresses where it runs, unless its HOME has this file.
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    environment = _QUIET | {
        "HOME": home,
        # A cluster that `ray.init` did not start would still report that its reports are off.
        "RAY_USAGE_STATS_REPORT_URL": "",
        # Ray would write a token of its own, announce it on the terminal, and offer it again to the next cluster.
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "FEDSEMI_HOME": str(Path.home()),
        "PYTHONUSERBASE": site.getuserbase(),
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
    }
    # Ray reads that last variable as it is imported, which the caller may have done already.
    with patch.dict(os.environ, environment), patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False):
        AuthenticationTokenLoader.instance().reset_cache()
        yield


def _in_this_environment() -> AbstractContextManager[bool]:
    """Under `uv run`, Ray would copy the current folder, data and all, and build each actor a new environment."""
    return patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)


@contextmanager
def _local_ray(cpus: int) -> Iterator[None]:
    others = set(psutil.Process().children())
    started: list[psutil.Process] = []
    with tempfile.TemporaryDirectory(prefix="fedsemi-ray-") as home:
        try:
            with quiet_environment(home), _in_this_environment():
                _start(cpus)
            started = [child for child in psutil.Process().children() if child not in others]
            yield
        finally:
            _stop(started)


def _start(cpus: int) -> None:
    try:
        ray.init("local", num_cpus=cpus, include_dashboard=False, logging_level=logging.ERROR, log_to_driver=False)
    except Exception as error:  # Ray raises a bare Exception where a busy machine keeps it waiting for 30 s.
        raise AuditError(f"Ray did not start: {error} Repeat the command, or set compute.workers = 0.") from error


def _stop(started: list[psutil.Process]) -> None:
    """`ray.shutdown` returns while its workers and agents are still exiting."""
    family = list(started)
    for process in started:
        with suppress(psutil.NoSuchProcess):
            family += process.children(recursive=True)
    ray.shutdown()
    # So that the caller's next Ray looks for the caller's token.
    AuthenticationTokenLoader.instance().reset_cache()
    for process in family:
        with suppress(psutil.NoSuchProcess):
            process.kill()
    psutil.wait_procs(started, timeout=_EXIT_WAIT_S)
