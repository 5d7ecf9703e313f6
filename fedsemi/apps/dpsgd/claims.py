"""The ε that an app itself reports, and the client whose records test it."""

from fedsemi.apps.dpsgd.protocol import NO_CLIENT, Reported, Watched
from fedsemi.core.claims import Covers

# Leaks that differ by less are equal but for the luck of a run's batches.
_EQUAL = 0.98


def last_of(reports: list[Reported]) -> Reported:
    """The last from an accountant, or else the last target."""
    return [one for one in reports if not one.is_target or all(other.is_target for other in reports)][-1]


def reported_claim(watched: Watched, covers: Covers) -> Reported | None:
    """For the run, the largest of each client's last. For a round, the largest of all."""
    found = [
        one
        for reports in watched.reported.values()
        for one in reports
        if one is last_of(reports) or (covers == "round" and one.is_target == last_of(reports).is_target)
    ]
    return max(found, key=lambda one: one.epsilon, default=None)


def reported_by(watched: Watched, client: int) -> list[Reported]:
    return watched.reported.get(client) or watched.reported.get(NO_CLIENT) or []


def host_of(watched: Watched, covers: Covers, delta: float | None) -> int:
    """The client that seems to leak most. With the `delta` of a reported claim, none that reports at a larger δ."""

    def covered(client: int) -> bool:
        reports = reported_by(watched, client)
        return delta is None or not reports or last_of(reports).delta <= delta

    total = sum if covers == "run" else max
    clients = [client for client in sorted(watched.clients) if covered(client)] or sorted(watched.clients)
    leaks = {client: total(watched.clients[client].leak.values()) for client in clients}
    return next(client for client, leak in leaks.items() if leak >= _EQUAL * max(leaks.values()))
