"""A report as one HTML page that needs no network and no script."""

import base64
import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from itertools import chain
from pathlib import Path
from typing import Any
from urllib.parse import quote

import jinja2
import tomli_w
from markupsafe import Markup

from fedsemi.core.grouping import grouped
from fedsemi.report import numbers, wording
from fedsemi.report.aimed_plots import aimed_plots
from fedsemi.report.canvas import Plot
from fedsemi.report.choice import picks, setting_sentence
from fedsemi.report.clients import client_plots
from fedsemi.report.comparison import Entry, cautions, caveats_of, configurations, sweep_entries
from fedsemi.report.comparison_plots import ComparisonPlots
from fedsemi.report.evidence import read_evidence
from fedsemi.report.lead import Lead, headline_sentence
from fedsemi.report.picture import canary_png
from fedsemi.report.questions import observer_sentence, secret_sentence, strongest, this_canary, worst_case
from fedsemi.report.run_plots import canary_plots, round_plots
from fedsemi.results.result import Result, SweepResult
from fedsemi.scenario.catalog import ATTACKS
from fedsemi.scenario.games import game_of


@dataclass(frozen=True)
class Page:
    title: str
    body: str
    plots: Sequence[Plot]
    pictures: dict[str, bytes]

    @property
    def plot_files(self) -> dict[str, str | bytes]:
        drawn = {f"{plot.name}.{kind}": getattr(plot, kind) for plot in self.plots for kind in ("svg", "pdf")}
        return drawn | self.pictures

    @property
    def document(self) -> str:
        return _render("document", title=self.title, body=Markup(self.body))


def notebook_html(result: Result | SweepResult) -> str:
    """The page's body, whose styles reach nothing outside it."""
    page = run_page(result) if isinstance(result, Result) else comparison_page(sweep_entries(result), result, {})
    return page.body


def run_page(result: Result) -> Page:
    result = result.to_pass_on()
    scenario, evidence = result.scenario_to_pass_on, read_evidence(result)
    lead, of_canary = Lead(result), this_canary(result)
    plots = {"worst": aimed_plots(lead), "canary": canary_plots(result, evidence), "rounds": round_plots(result)}
    plots["clients"] = client_plots(result)
    png = None if evidence.canary is None else canary_png(evidence.canary)
    # `base` is where this machine keeps the files, which a page that is passed on need not tell.
    settings = {key: value for key, value in scenario.as_dict().items() if key != "base" and value != {}}
    body = _render(
        "run",
        result=result,
        scenario=scenario,
        game=game_of(scenario),
        scenario_toml=tomli_w.dumps(settings),
        best=strongest(result.rows),
        lead=lead,
        headline=headline_sentence(result),
        worst=worst_case(result),
        of_canary=of_canary,
        views=grouped(
            of_canary.by_attack if of_canary else (),
            lambda attack: str(ATTACKS[attack].view) if attack in ATTACKS else "what its own code declares",
        ),
        secret=secret_sentence(result) if scenario.canary.kind == "text" else None,
        observers=observer_sentence(result),
        plots=plots,
        canary=png and base64.b64encode(png).decode(),
    )
    title = f"{wording.verdict_title(result.verdict)}: {result.folder.name}"
    return Page(title, body, list(chain(*plots.values())), {"canary.png": png} if png else {})


def comparison_page(entries: Sequence[Entry], sweep: SweepResult | None, links: dict[str, str]) -> Page:
    """Of a sweep's cells, or with no `sweep`, of separate runs. `links` leads from their names to their own pages."""
    found = configurations(entries)
    drawn = ComparisonPlots(found)
    body = _render(
        "comparison",
        sweep=sweep,
        entries=entries,
        configurations=found,
        sections=drawn.sections,
        fronts=drawn.fronts,
        cautions=list(cautions(entries)),
        caveats=caveats_of(entry.result for entry in entries),
        links=links,
        setting=setting_sentence(entries),
        picks=picks(found),
    )
    title = f"{wording.verdict_title(sweep.verdict)}: {sweep.folder.name}" if sweep else f"{len(entries)} runs compared"
    return Page(title, body, [plot for section in drawn.sections for plot in section.plots], {})


def link(target: Path, folder: Path) -> str:
    """From a page in this folder."""
    return quote(os.fsencode(Path(os.path.relpath(target, folder.resolve())).as_posix()))


def _render(name: str, **values: Any) -> str:
    return wording.printable(_templates().get_template(f"{name}.html.jinja").render(values))


@cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("fedsemi.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.globals |= {"wording": wording, "numbers": numbers}
    templates.filters |= {"number": numbers.number, "floored": numbers.floored, "percent": numbers.percent}
    templates.filters["setting"] = wording.setting_text
    return templates
