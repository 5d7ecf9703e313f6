"""fedsemi's own clients, as the app's process sees them. They train in fedsemi's process, which has torch loaded."""

import random
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from flwr.app import Array, ArrayRecord, Context, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.clientapp import ClientApp

from fedsemi.apps.inside.records import WEIGHT_KEY, arrays_of, record_in, shapes_of
from fedsemi.apps.protocol import Ask, Model
from fedsemi.core.errors import AuditError


class OwnClients:
    """They answer as those of Flower's quickstart do, with weights and metrics."""

    def __init__(self, initial: Model | None, ask: Callable[[Ask], tuple[Model, dict[str, Any]]]) -> None:
        self.model, self._ask = initial or {}, ask

    @property
    def initial(self) -> ArrayRecord | None:
        return _record(self.model) if self.model else None

    def app(self, mods: list[Any], legacy: bool) -> ClientApp:
        if legacy:
            return ClientApp(client_fn=lambda context: _LegacyClient(self, context).to_client(), mods=mods)
        app = ClientApp()
        app.train(mods=mods)(lambda message, context: self._reply(message, context, True))
        app.evaluate()(lambda message, context: self._reply(message, context, False))
        return app

    def ask(
        self, model: Model, config: Mapping[str, Any], context: Context, trains: bool
    ) -> tuple[Model, dict[str, Any]]:
        if not shapes_of(self.model).items() <= shapes_of(model).items():
            raise AuditError(
                f"Your strategy sent a client no record with the model's arrays, {shapes_of(self.model)}. "
                "To audit it with clients of your own, use flower.client or flower.app."
            )
        # As Flower's FedProx names it, in the Message API and in the legacy one.
        mu = config.get("proximal-mu", config.get("proximal_mu"))
        return self._ask(Ask(int(context.node_config["partition-id"]), model, trains, random.getrandbits(62), mu))

    def _reply(self, message: Message, context: Context, trains: bool) -> Message:
        config = {key: value for record in message.content.config_records.values() for key, value in record.items()}
        model, metrics = self.ask(arrays_of(record_in(message.content, shapes_of(self.model))), config, context, trains)
        content = RecordDict({"arrays": _record(model)} if trains else {})
        content["metrics"] = MetricRecord(metrics)
        return Message(content, reply_to=message)


class _LegacyClient(NumPyClient):
    def __init__(self, clients: OwnClients, context: Context) -> None:
        self._clients, self._context = clients, context

    def get_parameters(self, config: Any) -> Any:
        return list(self._clients.model.values())

    def fit(self, parameters: Any, config: Any) -> Any:
        model, metrics = self._asked(parameters, config, True)
        return list(model.values()), metrics.pop(WEIGHT_KEY), metrics

    def evaluate(self, parameters: Any, config: Any) -> Any:
        _, metrics = self._asked(parameters, config, False)
        return metrics["eval_loss"], metrics[WEIGHT_KEY], {}

    def _asked(self, parameters: Any, config: Any, trains: bool) -> tuple[Model, dict[str, Any]]:
        return self._clients.ask(
            dict(zip(self._clients.model, parameters, strict=False)), config, self._context, trains
        )


def _record(model: Model) -> ArrayRecord:
    return ArrayRecord({name: Array(np.asarray(values)) for name, values in model.items()})
