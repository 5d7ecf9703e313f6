"""The `[flower]` table: a user's own Flower code."""

from __future__ import annotations

import tomllib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from fedsemi.core.errors import InputError
from fedsemi.core.settings import Count, Problem, Table, dotted
from fedsemi.core.usercode import is_spec, spec_problem
from fedsemi.data.settings import located

if TYPE_CHECKING:
    from fedsemi.scenario.schema import Scenario

_APP_NODES = 10
# Keys of a run config that give the number of nodes.
_NODE_KEYS = ("num-supernodes", "num-partitions", "num-clients", "num-nodes")
_MECHANISM_KEYS = ("target_quantile", "clip_learning_rate", "count_noise")


class Flower(Table):
    """Audit your own Flower code. `[privacy]` then states the claim and configures nothing."""

    strategy: str | None = None
    """`module:function` that takes no arguments and returns a strategy of either API, or a ServerApp as
    `module:name`. Without `client`, it runs with fedsemi's clients."""
    client: str | None = None
    """With `strategy`: your own clients, as `module:name` of a `client_fn` or a ClientApp."""
    app: str | None = None
    """A folder with a Flower app's `pyproject.toml`. It runs on `data.clients` nodes: by default as many as its
    files or its strategy ask for, or else 10."""
    mods: list[str] = []
    """With `strategy`: mods around the clients' training, as `module:name`, the outermost first."""
    run_config: dict[str, Any] = {}
    """With `app`: values that override its `[tool.flwr.app.config]`."""
    privacy_outside_train: bool = False
    """With your own clients: declares that mods and the server do all the clipping and noising, and the train
    function none. Its replies are then replaced, whatever probes find."""
    weight: Count | None = None
    """The `num-examples` that the auditing client reports. By default the largest honest client's, or for a
    `natural` canary its partition's own."""
    malformed: list[Literal["nan", "order"]] = []
    """What else the auditing client may send in trials: a NaN, or its arrays in another order."""
    unconfined: bool = False
    """Agrees to run your code where the system cannot keep it from changing files outside its scratch copy."""

    @property
    def in_use(self) -> bool:
        return self.strategy is not None or self.app is not None

    @property
    def brings_clients(self) -> bool:
        return self.app is not None or self.client is not None


class App(NamedTuple):
    folder: Path
    server: str
    client: str
    config: dict[str, Any]
    nodes: int | None
    """If its files say."""


def read_app(scenario: Scenario) -> App:
    folder = located(scenario.flower.app or "", scenario.base_folder)
    path = folder / "pyproject.toml"
    try:
        settings = tomllib.loads(path.read_text(encoding="utf-8"))["tool"]["flwr"]
        server, client = (str(settings["app"]["components"][name]) for name in ("serverapp", "clientapp"))
        federations = dotted(settings.get("federations", {}))
        config = dict(settings["app"].get("config", {}))
        values = dotted(config) | dotted(scenario.flower.run_config)
        stated = [federations.get(f"{federations.get('default')}.options.num-supernodes")]
        stated += [values.get(spelt) for key in _NODE_KEYS for spelt in (key, key.replace("-", "_"))]
        return App(folder, server, client, config, next((n for n in stated if type(n) is int and n > 0), None))
    except OSError as error:
        raise InputError(f"{path} cannot be read: {error.strerror}. Name the folder that holds the app's.") from None
    except ValueError as error:
        raise InputError(f"{path} is not valid TOML: {error}.") from None
    except (KeyError, TypeError, AttributeError):
        raise InputError(f"{path} needs serverapp and clientapp under [tool.flwr.app.components].") from None


def own_code_defaults(scenario: Scenario) -> Scenario:
    """Defaults that differ under `[flower]`. They are applied before all others."""
    flower = scenario.flower
    tables: dict[str, Table] = {"audit": scenario.audit.with_defaults(rounds="auto")}
    if flower.brings_clients:
        with suppress(InputError):  # The checks report it.
            nodes = read_app(scenario).nodes if flower.app else None
            tables["data"] = scenario.data.with_defaults(clients=nodes or _APP_NODES)
    return scenario.model_copy(update=tables)


def own_code_problems(scenario: Scenario) -> Iterator[Problem]:
    flower = scenario.flower
    if not flower.in_use:
        for key in _changed_keys(flower):
            yield Problem(f"flower.{key}", "has no effect without flower.strategy or flower.app. Give one of them.")
        if scenario.privacy.unit not in (None, unit := scenario.mechanism.unit):
            yield Problem(
                "privacy.unit",
                f'"{scenario.privacy.mechanism}" protects a {unit}. Remove this key; the built-in mechanism for one '
                'record is "dp-sgd".',
            )
        return
    if flower.strategy is not None and flower.app is not None:
        yield Problem("flower.app", "give either flower.strategy or flower.app, not both.")
    else:
        yield from _strategy_problems(scenario) if flower.app is None else _app_problems(scenario)
    yield from _claim_problems(scenario)
    yield from _game_problems(scenario)
    if scenario.audits_own_records:
        yield from _record_problems(scenario)


def judges_observer(scenario: Scenario) -> bool:
    """Whether `audit.observer` follows the unit here, and not the mechanism. The code may yet have to show its unit."""
    undecided = scenario.flower.brings_clients and scenario.privacy.unit is None
    return scenario.audits_own_records or (undecided and scenario.audit.observer == "steps")


def _record_problems(scenario: Scenario) -> Iterator[Problem]:
    flower = scenario.flower
    if not flower.brings_clients:
        yield Problem(
            "privacy.unit",
            "a record-level audit replays the steps of your own clients' Opacus optimiser, and the clients here are "
            "fedsemi's. Give flower.client or flower.app.",
        )
    if scenario.audit.observer not in ("auto", "steps"):
        yield Problem(
            "audit.observer",
            'at record level, "aimed" sees the steps of your optimiser, and "semi" the global models. Remove this key.',
        )
    unused = {f"flower.{key}" for key in _changed_keys(flower)} | {
        f"audit.{key}" for key in _changed_keys(scenario.audit)
    }
    for key in sorted(unused & {"flower.privacy_outside_train", "flower.weight", "flower.malformed", "audit.horizon"}):
        yield Problem(key, 'is for an audit of whole clients. Remove it, or set privacy.unit = "client".')


def _changed_keys(table: Table) -> list[str]:
    """A resolved scenario states every key, so a key counts as set only if it differs from its default."""
    return [key for key, field in type(table).model_fields.items() if getattr(table, key) != field.default]


def _strategy_problems(scenario: Scenario) -> Iterator[Problem]:
    flower = scenario.flower
    named = [("strategy", flower.strategy or ""), *(("mods", mod) for mod in flower.mods)]
    for key, spec in named + [("client", flower.client or "")] * (flower.client is not None):
        if problem := spec_problem(spec, scenario.base_folder):
            yield Problem(f"flower.{key}", problem)
    if flower.run_config:
        yield Problem("flower.run_config", "is for flower.app. Remove it.")
    if flower.privacy_outside_train and flower.client is None:
        yield Problem("flower.privacy_outside_train", "is for flower.app or flower.client. Remove it.")


def _app_problems(scenario: Scenario) -> Iterator[Problem]:
    flower = scenario.flower
    if flower.mods:
        yield Problem("flower.mods", "an app's mods are those of its ClientApp. Add them there, and remove this key.")
    if flower.client is not None:
        yield Problem("flower.client", "an app's clients are its ClientApp. Remove this key.")
    try:
        app = read_app(scenario)
    except InputError as error:
        yield Problem("flower.app", str(error))
        return
    for spec in (app.server, app.client):
        if problem := spec_problem(spec, app.folder):
            yield Problem("flower.app", problem)
    known = dotted(app.config)
    for key, value in dotted(app.config | flower.run_config).items():
        if key not in known:
            yield Problem("flower.run_config", f"the app has no {key!r}. It has: {', '.join(known) or 'no config'}.")
        elif not isinstance(value, bool | int | float | str):
            yield Problem("flower.run_config", f"{key!r} should be a number, a text, true or false.")


def _claim_problems(scenario: Scenario) -> Iterator[Problem]:
    privacy = scenario.privacy
    if scenario.mechanism.correlated or scenario.record_level or is_spec(privacy.mechanism):
        yield Problem(
            "privacy.mechanism",
            f'the claim of "{privacy.mechanism}" cannot be tested on your own code. Remove this key, and state '
            'privacy.epsilon; for DP-SGD with Opacus, also privacy.unit = "record".',
        )
    if not scenario.mechanism.private and privacy.epsilon is not None:
        yield Problem("privacy.epsilon", 'privacy.mechanism = "none" claims nothing. Remove one of the two.')
    if privacy.target_epsilon is not None:
        yield Problem(
            "privacy.target_epsilon",
            "your code sizes its own noise. State what it claims, as privacy.noise_multiplier or privacy.epsilon.",
        )
    unused = [f"privacy.{key}" for key in _changed_keys(privacy) if key in _MECHANISM_KEYS]
    # The server's other defaults follow its optimiser.
    unused += [f"server.{key}" for key in _changed_keys(scenario.server)[:1]]
    for key in unused:
        yield Problem(key, "configures fedsemi's own server, and yours runs in its place. Set it in your strategy.")


def _game_problems(scenario: Scenario) -> Iterator[Problem]:
    audit, canary = scenario.audit, scenario.canary
    limits: dict[str, tuple[object, list[Any]]] = {
        "audit.game": (audit.game, ["replay"]),
        "audit.attacks": (sorted(audit.attacks, reverse=True), [["semi", "aimed"], ["semi"], ["aimed"]]),
        "audit.release_every": (audit.release_every, [1]),
        "audit.reference_size": (audit.reference_size, [type(audit)().reference_size] * (not scenario.record_level)),
        "canary.kind": (canary.kind, ["update", "natural"]),
        "canary.participation": (canary.participation, ["once"]),
    }
    for key, (value, allowed) in limits.items():
        if allowed and value not in allowed:
            choices = " or ".join(map(repr, allowed)).replace("'", '"')
            yield Problem(key, f"an audit of your own Flower code takes {choices} alone. Remove this key.")
    if scenario.flower.malformed and canary.kind != "update":
        yield Problem("flower.malformed", 'needs canary.kind = "update".')
