"""The scenarios that come with fedsemi."""

from importlib.resources import files
from pathlib import Path


def shipped_scenarios() -> dict[str, Path]:
    """Scenario files by name, such as `quickstart` or `paper/mean`."""
    root = Path(str(files("fedsemi_scenarios")))
    paths = (path for path in root.rglob("*.toml") if path.name != "pyproject.toml")
    named = {path.relative_to(root).with_suffix("").as_posix(): path for path in paths}
    return dict(sorted(named.items(), key=lambda item: ("/" in item[0], item[0])))


def headline(path: Path) -> str:
    """A shipped scenario says what it is for in its first line."""
    return path.read_text(encoding="utf-8").partition("\n")[0].removeprefix("#").strip()
