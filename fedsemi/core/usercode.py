"""Importing the code that a scenario names as `module:name`, and reporting its failures."""

import ast
import hashlib
import importlib
import importlib.util
import os
import sys
import time
import traceback
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from importlib.machinery import ModuleSpec, PathFinder
from operator import attrgetter
from pathlib import Path
from types import ModuleType
from typing import Any

from fedsemi.core.errors import AuditError, InputError

_RESERVED = sys.stdlib_module_names | {"fedsemi", "__main__"}
_PLUMBING = (f"{Path(__file__).parents[1]}{os.sep}", str(Path(importlib.__file__).parent), "<frozen ")


class _Imports:
    """The folder that leads `sys.path`, and what has been imported from it since it was put there."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder, self.began, self.earlier = folder, time.time(), set(sys.modules)
        self.sources: dict[Path, bytes] = {}

    def packages(self) -> set[str]:
        new = sys.modules.keys() - self.earlier
        return {name for name in new if "." not in name and self.folder in _homes(sys.modules[name])} - _RESERVED

    def is_edited(self, path: Path) -> bool:
        if not path.is_file():
            return True
        # No source is held of a module whose name was computed.
        return path.read_bytes() != self.sources[path] if path in self.sources else path.stat().st_mtime > self.began


_imports = _Imports()


def import_from(folder: Path, packages: Iterable[str] = ()) -> None:
    """From now on, look in `folder` first. The last folder's modules are forgotten, and so are `packages`."""
    global _imports
    _forget(_imports.packages().union(name for name in packages if not _is_library(name)))
    # A script such as statistics.py must not stand in for the standard module when a library asks for that.
    for name in sys.stdlib_module_names:
        with suppress(ImportError):
            if _source_file(name, folder):
                importlib.import_module(name)
    sys.path[:] = [str(folder), *_other_paths()]
    importlib.invalidate_caches()
    _imports = _Imports(folder)


def load_object(spec: str, base: Path, key: str) -> Any:
    """The object that `spec` names, looked up from `base` and then among installed packages.

    It is the same object at each call, until a source file is edited or another folder is used.
    """
    if problem := spec_problem(spec, base):
        raise InputError(f"{key}: {problem}")
    _prepare(spec.partition(":")[0], base.resolve())
    before, sys.dont_write_bytecode = sys.dont_write_bytecode, True
    try:
        return import_object(spec, key)
    finally:
        sys.dont_write_bytecode = before


def import_object(spec: str, key: str) -> Any:
    """From `sys.path` as it is."""
    module_name, _, name = spec.partition(":")
    try:
        module = importlib.import_module(module_name)
    except (Exception, SystemExit) as error:
        raise InputError(f"{key}: importing {module_name} failed:\n{users_traceback(error)}") from error
    try:
        return attrgetter(name)(module)
    except AttributeError:
        own = [label for label, item in vars(module).items() if getattr(item, "__module__", 0) == module_name]
        raise InputError(
            f"{key}: {getattr(module, '__file__', module_name)} has no {name!r}. "
            f"It defines: {', '.join(own) or 'no function or class'}."
        ) from None


def is_spec(text: str) -> bool:
    """Whether `text` has the form `module:name`, which no path has."""
    module, _, name = text.partition(":")
    return all(part.isidentifier() for part in (*module.split("."), *name.split(".")))


def spec_problem(spec: str, base: Path) -> str | None:
    """What is wrong with `spec`, as far as can be told without importing anything."""
    if not is_spec(spec):
        return f'{spec!r} is not of the form module:name. For `make` in my_code.py, write "my_code:make".'
    module = spec.partition(":")[0]
    package = _top(module)
    if (base / f"{package}.py").is_file() and _is_library(package):
        return f"{base / package}.py has the name of a library that is in use. Rename the file."
    if package not in _RESERVED and (_source_file(module, base) or _as_path(module, base).is_dir()):
        return None
    elsewhere = (package in sys.modules and package not in _imports.packages()) or _installed_spec(package)
    if elsewhere and not _source_file(package, base):
        return None
    if module.endswith(".py"):
        return f'name the module without .py: "{spec.replace(".py:", ":")}".'
    return f"no module {module!r}: {_as_path(module, base)}.py does not exist, and no such package is installed."


def source_fingerprint(spec: str, base: Path) -> str:
    """A hash of the module's source and of the local modules that it imports."""
    module, _, name = spec.partition(":")
    package = _top(module)
    if module == "__main__":
        # A notebook has no file, so the object stands for its source.
        import cloudpickle

        script = getattr(sys.modules[module], "__file__", None)
        content = Path(script).read_bytes() if script else cloudpickle.dumps(load_object(spec, base, name))
        return hashlib.sha256(content).hexdigest()
    sources = _sources(module, base)
    if not sources and (installed := _installed_spec(package)) and installed.has_location:
        root = Path(str(installed.origin)).parents[1 if installed.submodule_search_locations else 0]
        # A library is too large to follow; a package under development is followed like a local one.
        sources = _sources(module, root, follow=not _in_site_packages(root))
    digest = hashlib.sha256(spec.encode())
    for label, source in sorted(sources.items()):
        digest.update(label.encode() + hashlib.sha256(source.replace(b"\r\n", b"\n")).digest())
    return digest.hexdigest()


def source_files(spec: str, base: Path) -> list[Path]:
    """The files under `base` that `spec` needs."""
    return [path for name in _sources(spec.partition(":")[0], base) if (path := _source_file(name, base))]


def user_modules() -> list[ModuleType]:
    """The modules loaded from the current scenario's folder, which other processes cannot import."""
    packages = _imports.packages()
    return [sys.modules[name] for name in sorted(sys.modules.keys() - _imports.earlier) if _top(name) in packages]


def user_sources() -> tuple[Path, dict[Path, bytes]]:
    """The current folder, and by relative path all its modules and loaded packages: any may be imported later."""
    folder, packages = _imports.folder, _imports.packages()
    if folder is None or not packages:
        return Path(), {}
    paths = [*folder.glob("*.py"), *(path for name in packages for path in (folder / name).rglob("*.py"))]
    sources = {path: path.read_bytes() for path in paths if path.is_file()} | _imports.sources
    return folder, {path.relative_to(folder): source for path, source in sources.items()}


@contextmanager
def users_code(where: str) -> Iterator[None]:
    """Report an exception in the block as the user's, with their traceback."""
    try:
        yield
    except (InputError, AuditError):
        raise
    except (Exception, SystemExit) as error:
        raise AuditError(f"Your code failed in {where}:\n{users_traceback(error)}") from error


def users_traceback(error: BaseException) -> str:
    report = traceback.TracebackException.from_exception(error)
    report.stack[:] = [frame for frame in report.stack if not frame.filename.startswith(_PLUMBING)]
    return "".join(report.format()).rstrip()


def _prepare(module: str, folder: Path) -> None:
    """See to it that importing `module` gives what is in `folder` now."""
    loaded = {Path(file) for one in user_modules() if (file := getattr(one, "__file__", None))}
    edited = list(filter(_imports.is_edited, loaded.union(_imports.sources)))
    for path in edited:
        # An import inside a function leaves bytecode, which misses an edit of equal length within one second.
        with suppress(OSError):
            Path(importlib.util.cache_from_source(str(path))).unlink()
    if edited or folder != _imports.folder:
        import_from(folder)
    sys.path[:] = [str(folder), *_other_paths()]
    if module not in sys.modules or _source_file(module, folder) not in _imports.sources:
        sources = _sources(module, folder)
        _imports.sources |= {own: source for name, source in sources.items() if (own := _source_file(name, folder))}
        # The caller may have imported a module of the same name, or an older state of this one.
        _forget({name for name in map(_top, sources) if not _is_library(name)} - _imports.packages())
        importlib.invalidate_caches()


def _other_paths() -> list[str]:
    paths = list(sys.path)
    with suppress(ValueError):
        paths.remove(str(_imports.folder))
    return paths


def _homes(module: ModuleType) -> list[Path]:
    """The entries of `sys.path` that a top-level module comes from. A namespace package can have several."""
    spec = getattr(module, "__spec__", None)
    return [Path(place).parent for place in spec.submodule_search_locations or [spec.origin or ""]] if spec else []


def _installed_spec(package: str) -> ModuleSpec | None:
    specs = (finder.find_spec(package, _other_paths() if finder is PathFinder else None) for finder in sys.meta_path)
    return next(filter(None, specs), None)


def _in_site_packages(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _is_library(package: str) -> bool:
    if package in _imports.packages():
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in _RESERVED or _in_site_packages(Path(file or ""))


def _forget(packages: set[str]) -> None:
    for name in [name for name in sys.modules if _top(name) in packages]:
        del sys.modules[name]
        _imports.earlier.discard(name)


def _top(module: str) -> str:
    return module.partition(".")[0]


def _as_path(module: str, folder: Path) -> Path:
    return folder.joinpath(*module.split("."))


def _source_file(module: str, folder: Path) -> Path | None:
    stem = _as_path(module, folder)
    return next((path for path in (stem / "__init__.py", Path(f"{stem}.py")) if path.is_file()), None)


def _sources(module: str, folder: Path, follow: bool = True) -> dict[str, bytes]:
    """The source of `module`, of its packages, and of all that they import from `folder`."""
    found: dict[str, bytes] = {}
    pending = [module]
    while pending:
        name = pending.pop()
        if not name or name in found or _top(name) in _RESERVED:
            continue
        parent = name.rpartition(".")[0]
        pending.append(parent)
        if path := _source_file(name, folder):
            found[name] = path.read_bytes()
            if follow:
                pending += imports_in(found[name], name if path.name == "__init__.py" else parent)
    return found


def imports_in(source: bytes, package: str) -> Iterator[str]:
    try:
        tree = ast.parse(source)
    except (SyntaxError, ValueError):
        return  # Importing the module reports it.
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            anchor = package.rsplit(".", node.level - 1)[0] if node.level else ""
            yield from (".".join(filter(None, (anchor, node.module, alias.name))) for alias in node.names)


def users_code_in(part: object) -> AbstractContextManager[None]:
    """`users_code` for a plug-in. A built-in part's failure is ours, and keeps its traceback."""
    kind = part if isinstance(part, type) else type(part)
    return users_code(f"the plug-in {kind.__name__}") if is_plugin(kind) else nullcontext()


def is_plugin(kind: type) -> bool:
    return not kind.__module__.startswith("fedsemi.")
