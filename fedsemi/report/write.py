"""Writing reports into folders. The pages are imported on first use, since matplotlib is slow to import."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from fedsemi.errors import InputError
from fedsemi.files import write_atomically
from fedsemi.folders import claimed, default_folder, read_folder, write_marker
from fedsemi.report.comparison import Entry, compared_entries, sweep_entries
from fedsemi.report.tables import rounds_csv, summary_csv
from fedsemi.result import Result, SweepResult

if TYPE_CHECKING:
    from fedsemi.report.page import Page

_PAGE = "report.html"
# Every name that a plot can have. Other files in `plots/` are the user's.
_PLOT_NAMES = re.compile(
    r"(leakage|attacks|roc|scores|(gap|(accuracy|loss)-(claimed|audited|accountant))-(round|run)-(client|record))\.svg"
    r"|canary\.png"
)


def write_run_report(result: Result, out: Path | None = None) -> None:
    from fedsemi.report.page import run_page

    folder = out or result.folder
    write_atomically(folder / "rounds.csv", rounds_csv(result))
    _write_page(run_page(result), folder)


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
            write_run_report(source, out)
        else:
            for result in filter(None, (cell.result for cell in source.cells)):
                write_run_report(result, out / result.folder.name)
            write_sweep_report(source, out)
    return out / _PAGE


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
    manifest = "result.json" if in_place else f"{kind}-report.json"
    with claimed(out, manifest):
        if not in_place:
            write_marker(out / manifest)
        yield


def _write_comparison(entries: Sequence[Entry], sweep: SweepResult | None, homes: dict[str, Path], out: Path) -> None:
    from fedsemi.report.page import comparison_page, link

    write_atomically(out / "summary.csv", summary_csv(entries))
    links = {name: link(home / _PAGE, out) for name, home in homes.items() if (home / _PAGE).exists()}
    _write_page(comparison_page(entries, sweep, links), out)


def _write_page(page: "Page", folder: Path) -> None:
    for path in (folder / "plots").glob("*"):
        if _PLOT_NAMES.fullmatch(path.name) and path.name not in page.plot_files:
            path.unlink()
    for name, content in page.plot_files.items():
        write_atomically(folder / "plots" / name, content)
    # Last, because a run takes the page as the sign that its report is whole.
    write_atomically(folder / _PAGE, page.document)
