"""Leakage by client: who was audited, the client-by-round map, and leakage against a client's size and skew."""

import numpy as np
from matplotlib.ticker import MaxNLocator

from fedsemi.report.canvas import CLAIM, COLOURS, Canvas, Plot, house_style
from fedsemi.report.wording import client_label
from fedsemi.results.result import ClientTable, Result

# The map has a labelled line for each, and the other plots a dot.
_MOST_LINES, _MOST_DOTS = 40, 2_000
_LONGEST_LABEL = 18
_NO_BOUND = "It is the Gaussian reading that semi should reach, and no bound."


def client_plots(result: Result) -> list[Plot]:
    table = result.client_table()
    if table is None or len(table.clients) == 1:
        return []
    with house_style():
        return [
            _map(result, table),
            _against(result, table, table.rows, "size", "the client's rows"),
            _against(result, table, table.skew, "skew", "label skew: total variation from all clients' labels"),
        ]


def _map(result: Result, table: ClientTable) -> Plot:
    order = np.argsort(-table.epsilon_predicted.max(1), kind="stable")[:_MOST_LINES]
    names = result.private.client_names if result.show_data and result.private else []
    labels = [client_label(at, names[at] if names else None) for at in table.clients[order].tolist()]
    labels = [label if len(label) <= _LONGEST_LABEL else f"{label[: _LONGEST_LABEL - 1]}…" for label in labels]
    canvas = Canvas((0.12, max(0.12 * len(order), 1.0)), left=0.3 + 0.06 * max(map(len, labels)), top=0.52)
    key, panel = canvas.panels
    cells = panel.imshow(table.epsilon_predicted[order], cmap="viridis", aspect="auto", interpolation="none")
    panel.figure.colorbar(cells, key, orientation="horizontal", ticklocation="top").set_ticks(MaxNLocator(5))
    key.set_title("predicted ε", fontsize=9, pad=23)
    columns = np.arange(0, len(table.rounds), -(-len(table.rounds) // 10))
    panel.set_xticks(columns, list(map(str, table.rounds[columns])))
    panel.set_yticks(range(len(order)), labels, fontsize=7)
    panel.set_xlabel("round in which the client takes part")
    panel.grid(False)
    which = (
        f"The {len(order)} most exposed of {len(table.clients):,} clients" if len(order) < len(table.clients) else ""
    )
    caption = f"{which or 'Every client'}, by its worst round. The colour is a prediction. {_NO_BOUND}"
    return canvas.finish("clients", "Leakage by client and round", caption)


def _against(result: Result, table: ClientTable, values: np.ndarray, name: str, label: str) -> Plot:
    canvas, worst = Canvas(), table.epsilon_predicted.max(1)
    panel, shown, audited = (
        canvas.panels[0],
        slice(None, None, -(-len(worst) // _MOST_DOTS)),
        result.clients[0].position,
    )
    canvas.explain("a client", panel.plot(values[shown], worst[shown], "o", color=COLOURS[0], ms=3.5, alpha=0.7))
    canvas.explain("audited", panel.plot(values[audited], worst[audited], "o", color=CLAIM, ms=9, mfc="none"))
    panel.set(xlabel=label, ylabel="predicted ε, worst round", ylim=(0, 1.1 * worst.max() or 1))
    caption = f"One client in {shown.step} is drawn. " * (shown.step > 1) + f"The height is a prediction. {_NO_BOUND}"
    return canvas.finish(f"clients-{name}", f"Leakage against a client's {name}", caption)
