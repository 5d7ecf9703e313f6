"""Writing reports into folders. The pages are imported on first use, since matplotlib is slow to import."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fedsemi.core.errors import InputError
from fedsemi.report.comparison import Entry, compared_entries, sweep_entries
from fedsemi.report.tables import clients_csv, rounds_csv, summary_csv
from fedsemi.results.folders import claimed, default_folder, refuse_if_no_marker, write_marker
from fedsemi.results.ledger import Ledger
from fedsemi.results.result import Result, SweepResult
from fedsemi.results.stored import RESULT, read_folder, write_result

if TYPE_CHECKING:
    from fedsemi.report.page import Page

_PAGE = "report.html"
_CANARY = "plots/canary.png"


def write_run_report(result: Result, out: Path | None = None) -> None:
    from fedsemi.report.page import run_page

    out, tables = out or result.folder, {"rounds.csv": rounds_csv(result)}
    # It holds names, so it stays in the run's own folder. Without private.json, writing it again would lose them.
    if out.resolve() == result.folder and result.private and (table := result.client_table()):
        tables["clients.csv"] = clients_csv(result, table, result.private.client_names)
    _write_page(run_page(result), tables, out)


def has_report(folder: Path) -> bool:
    ledger = Ledger(folder)
    return all(map(ledger.has, [_PAGE, *ledger.names]))


def withdraw_report(folder: Path) -> None:
    """Before the result changes, so that an interruption leaves no page of the earlier one."""
    ledger = Ledger(folder)
    for name in (_PAGE, _CANARY):
        ledger.remove(name)


def write_sweep_report(sweep: SweepResult, out: Path | None = None) -> None:
    folder = (out or sweep.folder).resolve()
    _write_comparison(sweep_entries(sweep), sweep, {cell.name: folder / cell.name for cell in sweep.cells}, folder)


def rebuild_report(folders: Sequence[Path], out: Path | None) -> Path:
    """The report of one run or sweep, in place unless `out` is given, or a comparison of several. Gives its page."""
    sources = list({source.folder: source for source in map(read_folder, map(Path.expanduser, folders))}.values())
    if not sources:
        raise InputError("Name at least one run folder.")
    out = out and out.expanduser()
    if len(sources) > 1:
        return _compare(sources, out) / _PAGE
    (source,) = sources
    out = out or source.folder
    with _sole_use(out, source):
        if isinstance(source, Result):
            _rebuild_run(source, out)
        else:
            for result in filter(None, (cell.result for cell in source.cells)):
                with _sole_use(out / result.folder.name, result):
                    _rebuild_run(result, out / result.folder.name)
            _reword_if_old(source, out)
            write_sweep_report(source, out)
    return out / _PAGE


def _rebuild_run(result: Result, out: Path) -> None:
    _reword_if_old(result, out)
    write_run_report(result, out)


def _reword_if_old(source: Result | SweepResult, out: Path) -> None:
    """The `result.json` beside a new page quotes no more than the page does."""
    if source.show_data is None and out.resolve() == source.folder:
        write_result(source.to_pass_on())


def _compare(sources: Sequence[Result | SweepResult], out: Path | None) -> Path:
    entries = compared_entries(sources)
    out = out or default_folder("comparison", sorted(source.folder for source in sources))
    with _sole_use(out, None):
        _write_comparison(entries, None, {entry.name: entry.result.folder for entry in entries if entry.result}, out)
    return out


@contextmanager
def _sole_use(out: Path, source: Result | SweepResult | None) -> Iterator[None]:
    """Of the source's own folder, or of one that is new, empty or holds an earlier report of the same kind."""
    in_place = source is not None and out.resolve() == source.folder
    kind = "comparison" if source is None else "run" if isinstance(source, Result) else "sweep"
    manifest = RESULT if in_place else f"{kind}-report.json"
    with claimed(out, manifest, lambda: None if in_place else refuse_if_no_marker(out / manifest)):
        if not in_place:
            write_marker(out / manifest)
        yield


def _write_comparison(entries: Sequence[Entry], sweep: SweepResult | None, homes: dict[str, Path], out: Path) -> None:
    from fedsemi.report.page import comparison_page, link

    links = {name: link(home / _PAGE, out) for name, home in homes.items() if (home / _PAGE).exists()}
    _write_page(comparison_page(entries, sweep, links), {"summary.csv": summary_csv(entries)}, out)


def _write_page(page: "Page", tables: dict[str, str], folder: Path) -> None:
    plots = {f"plots/{name}": content for name, content in page.plot_files.items()}
    # The page comes last, because a run takes it as the sign that its report is whole.
    files = {**tables, **plots, _PAGE: page.document}
    ledger = Ledger(folder)
    for name in ledger.names:
        if name.startswith("plots/") and name not in files:
            ledger.remove(name)
    ledger.write({name: content.encode() if isinstance(content, str) else content for name, content in files.items()})
