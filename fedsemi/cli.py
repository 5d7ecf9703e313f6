"""The command line. It parses, calls the Python API and prints; each command imports what it needs."""

import gc
import io
import json
import signal
import sys
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stdout
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from fedsemi import __version__
from fedsemi.core.errors import AuditError, InputError
from fedsemi.core.settings import Estimator
from fedsemi.core.visible import visible

FAILED, BAD_INPUT, REFUTED, INCONCLUSIVE, INTERRUPTED = 1, 2, 3, 4, 130


class _Commands(TyperGroup):
    def invoke(self, ctx: Any) -> Any:
        """Some usage errors repeat an argument as it is, and a shell's wildcard can put any file's name there."""
        try:
            return super().invoke(ctx)
        except Exception as error:
            if isinstance(getattr(error, "message", None), str) and hasattr(error, "exit_code"):
                error.message = visible(error.message)  # type: ignore[attr-defined]
            raise


app = typer.Typer(
    cls=_Commands,
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    epilog="Exit status: 0 finished, 1 failed, 2 bad input, 3 claim refuted, 4 inconclusive, 130 interrupted.",
)
ScenarioArgument = Annotated[
    str, typer.Argument(help="A scenario file, the name of a shipped one, or a Flower app's folder.")
]
Overrides = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="KEY=VALUE", help="Override a key, like audit.trials=1000."),
]
AsJson = Annotated[bool, typer.Option("--json", help="Print JSON.")]


@contextmanager
def explained() -> Iterator[None]:
    """Turn failures into messages and exit statuses. Whatever users' code prints goes to stderr."""
    try:
        with redirect_stdout(sys.stderr):
            yield
    except (InputError, AuditError, OSError) as error:
        typer.echo(visible(f"Error: {error}"), err=True)
        raise typer.Exit(BAD_INPUT if isinstance(error, InputError) else FAILED) from None
    except KeyboardInterrupt:
        typer.echo("Interrupted. Finished work is saved: repeat the command to resume.", err=True)
        raise typer.Exit(INTERRUPTED) from None


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fedsemi {__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[bool, typer.Option("--version", callback=_show_version, help="Print the version.")] = False,
) -> None:
    """Audit differentially private federated learning with sequential membership inference."""


@app.command()
def run(
    scenario: ScenarioArgument,
    out: Annotated[Path | None, typer.Option(help="The run folder; by default one under runs/.")] = None,
    overrides: Overrides = None,
    as_json: AsJson = False,
) -> None:
    """Run an audit. Repeating the command resumes it."""
    with explained():
        from fedsemi import api
        from fedsemi.scenario.load import parse_overrides

        result = api.run(scenario, out, overrides=parse_overrides(overrides or []), progress=True)
    from fedsemi.report.terminal import print_result
    from fedsemi.results.result import SweepResult

    if as_json:
        typer.echo(result.to_json())
        typer.echo(visible(f"Saved in {result.folder}"), err=True)
    else:
        print_result(result)
    if isinstance(result, SweepResult) and result.failed:
        raise typer.Exit(FAILED)
    raise typer.Exit({"refuted": REFUTED, "inconclusive": INCONCLUSIVE}.get(result.verdict or "", 0))


@app.command()
def check(scenario: ScenarioArgument, overrides: Overrides = None, as_json: AsJson = False) -> None:
    """Validate a scenario, and show its claim and the planned work."""
    with explained():
        from fedsemi import api
        from fedsemi.scenario.load import parse_overrides

        plan = api.check(scenario, overrides=parse_overrides(overrides or []))
    from fedsemi.report.terminal import print_plan

    typer.echo(plan.to_json()) if as_json else print_plan(plan)


@app.command("list")
def list_scenarios() -> None:
    """List the shipped scenarios."""
    from fedsemi.scenario.shipped import headline, shipped_scenarios

    shipped = shipped_scenarios()
    for name, path in shipped.items():
        typer.echo(f"{name:<{max(map(len, shipped))}}  {headline(path)}")


@app.command()
def init(
    name: Annotated[str, typer.Argument(help="A shipped scenario.")],
    out: Annotated[Path, typer.Option(help="The folder to copy it to.")] = Path(),
) -> None:
    """Copy a shipped scenario, with any code that it names, to edit."""
    with explained():
        from fedsemi.scenario.copying import copy_shipped

        written = copy_shipped(name, out)
    typer.echo(visible(f"Wrote {', '.join(map(str, written))}. Run it with: fedsemi run {written[0]}"))


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Run folders, or sweeps.")],
    out: Annotated[
        Path | None, typer.Option(help="Where to write. By default the run folder; for a comparison, one under runs/.")
    ] = None,
) -> None:
    """Rebuild a run's report from its saved scores, or compare several runs."""
    with explained():
        from fedsemi.report.write import rebuild_report

        page = rebuild_report(folders, out)
    typer.echo(visible(f"Wrote {page}"))


@app.command()
def bound(
    file: Annotated[Path, typer.Argument(help="A table with the columns member and score.")],
    delta: Annotated[float, typer.Option(help="The δ at which to bound ε.")],
    confidence: float = 0.95,
    estimator: Estimator = "rank",
    as_json: AsJson = False,
) -> None:
    """Bound ε from the scores of your own independent trials. A higher score means "member"."""
    with explained():
        from fedsemi.data.scores import read_scores
        from fedsemi.stats.bound import epsilon_lower_bound

        found = epsilon_lower_bound(*read_scores(file), delta=delta, confidence=confidence, estimator=estimator)
    if as_json:
        typer.echo(json.dumps({"epsilon_lower": found.epsilon} | asdict(found), indent=2, allow_nan=False))
    else:
        from fedsemi.report.terminal import print_bound

        print_bound(found)


@app.command()
def trace(
    folder: Annotated[Path, typer.Argument(metavar="DIR", help="Saved global models, one file for each round.")],
    scenario: Annotated[str, typer.Option(help="The scenario that names the data and the model.")],
    target: Annotated[int, typer.Option(help="The record's row in the data, counted from 0.")],
    as_json: AsJson = False,
) -> None:
    """Look for one record in a folder of saved global models."""
    with explained():
        from fedsemi import api

        found = api.trace(folder, scenario, target, progress=True)
    from fedsemi.report.terminal import print_trace

    typer.echo(found.to_json()) if as_json else print_trace(found)


def main() -> None:
    # Users' code may put a cell in a warning, or in an exception that ends in a traceback.
    plain = warnings.formatwarning
    warnings.formatwarning = lambda *parts, **named: visible(plain(*parts, **named))
    # A scheduler's request to stop is handled like Ctrl-C, so that Ray is shut down too.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Results hold ε and δ, which not every terminal's encoding has.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")
    # Importing torch makes a million objects. Searching them for cycles, again and again and at exit, takes a second.
    gc.set_threshold(100_000)
    try:
        app(prog_name="fedsemi")
    except Exception:
        typer.echo(visible(traceback.format_exc()), nl=False, err=True)
        sys.exit(FAILED)
    finally:
        # Triton, which peft imports, would report its frozen objects as leaks.
        if "triton" not in sys.modules:
            gc.freeze()
