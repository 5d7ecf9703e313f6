"""Metrics that the server releases beside the models."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from fedsemi.core.records import Finding
from fedsemi.diagnosis.probes import Canary, Probes
from fedsemi.diagnosis.replayed import Vector


def unnoised_metrics(probes: Probes, canary: Canary) -> Iterator[Finding]:
    """Those that follow the clients' data or updates, and that fresh randomness leaves as they are."""
    hosts, (stream, other) = probes.setting.hosts, probes.streams[:2]
    plain = replace(probes.quiet, others="copies", others_update=None)
    (usual,) = probes.replayed.play([(plain, stream)], metrics=True)
    if not usual.metrics:
        return
    changed = replace(plain, host=next((host for host in hosts[::-1] if host != plain.host), plain.host))
    redrawn, with_update = probes.replayed.play(
        [(plain, other), (replace(changed, update=canary.update), stream)], metrics=True
    )
    if with_update.failure:
        (with_update,) = probes.replayed.play([(changed, stream)], metrics=True)
    exact = [
        name
        for name, value in usual.metrics.items()
        if _equal(value, redrawn.metrics.get(name)) and not _equal(value, with_update.metrics.get(name, value))
    ]
    if exact:
        yield Finding(
            kind="metrics",
            message=f"The server releases {', '.join(exact)} with no noise added to what clients report. The claim "
            "and this audit's bound cover the models alone. Drop such metrics, or clip, noise and account for them.",
        )


def _equal(one: Vector, other: Vector | None) -> bool:
    if other is None or one.shape != other.shape:
        return False
    return bool(np.allclose(one, other, 1e-9, 0) if one.dtype.kind == "f" else np.array_equal(one, other))
