"""Finding the client that `canary.client` means."""

from fedsemi.core.errors import InputError, did_you_mean
from fedsemi.data.split import Split
from fedsemi.scenario.schema import Scenario

# Rows of `clients.csv`: about as many as a spreadsheet opens.
_MOST_PREDICTIONS = 1_000_000


def client_position(scenario: Scenario, split: Split) -> int | None:
    """None for all."""
    client, count, names = scenario.canary.client, len(split.clients), split.client_names
    if client == "all":
        if (predictions := count * len(scenario.audited_rounds)) > _MOST_PREDICTIONS:
            raise InputError(
                f'canary.client: "all" would predict {predictions:,} pairs of a client and a round, and the limit is '
                f"{_MOST_PREDICTIONS:,}. List fewer audit.rounds."
            )
        return None
    if isinstance(client, str) and client in names:
        return names.index(client)
    if isinstance(client, int) and client < count:
        return client
    positions = f"a position from 0 to {count - 1}"
    if not names:
        raise InputError(f'canary.client: these clients have no names. Use {positions}, or "all"; got {client!r:.80}.')
    raise InputError(
        f'canary.client: should be a name in quotes, {positions}, or "all"; got {client!r:.80}.'
        + did_you_mean(str(client), names)
    )
