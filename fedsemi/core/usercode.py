"""Importing the code that a scenario names as `module:name`, and reporting its failures."""

import ast
import hashlib
import importlib
import importlib.util
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from operator import attrgetter
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from fedsemi.core.errors import AuditError, InputError

_RESERVED = sys.stdlib_module_names | {"fedsemi", "__main__"}
_PLUMBING = (str(Path(__file__).parent), str(Path(importlib.__file__).parent), "<frozen ")


class _SourceOnly(SourceFileLoader):
    """Never uses bytecode, which misses an edit of equal length within one second."""

    source = b""

    def get_code(self, fullname: str) -> CodeType:
        self.source = self.get_data(self.path)
        return self.source_to_code(self.source, self.path)

    @property
    def edited(self) -> bool:
        return not Path(self.path).is_file() or self.get_data(self.path) != self.source


class _FolderFinder:
    """Serves imports from the current scenario's folder, those inside the user's functions included."""

    def __init__(self) -> None:
        self.folder = Path()
        self.served: set[str] = set()

    def find_spec(self, name: str, path: Sequence[str] | None = None, target: Any = None) -> ModuleSpec | None:
        if path is None:
            spec = _local_spec(name, self.folder)
        else:
            spec = PathFinder.find_spec(name, path) if name.partition(".")[0] in self.served else None
        if spec is not None:
            self.served.add(name)
            if isinstance(spec.loader, SourceFileLoader):
                spec.loader = _SourceOnly(name, spec.loader.path)
        return spec

    def turn_to(self, folder: Path, module: str) -> None:
        loaders = [getattr(loaded, "__loader__", None) for loaded in user_modules()]
        if folder != self.folder or any(isinstance(one, _SourceOnly) and one.edited for one in loaders):
            _forget(self.served)
            self.folder, self.served = folder, set()
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        importlib.invalidate_caches()
        # The caller may have imported a module of the same name, or an older state of this one.
        packages = {name.partition(".")[0] for name in _sources(module, folder)}
        _forget({name for name in packages - self.served if not _is_library(name)})


_FINDER = _FolderFinder()


def load_object(spec: str, base: Path, key: str) -> Any:
    """The object that `spec` names, looked up from `base` and then among installed packages."""
    if problem := spec_problem(spec, base):
        raise InputError(f"{key}: {problem}")
    module_name, _, name = spec.partition(":")
    _FINDER.turn_to(base.resolve(), module_name)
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
    package = module.partition(".")[0]
    if (base / f"{package}.py").is_file() and _is_library(package):
        return f"{base / package}.py has the name of a library that is in use. Rename the file."
    local = _local_spec(package, base)
    if local and (module == package or _source_file(module, base) or _as_path(module, base).is_dir()):
        return None
    if not local and package not in _FINDER.served and (package in sys.modules or _installed_spec(package)):
        return None
    if not local and PathFinder.find_spec(package):
        return None
    if module.endswith(".py"):
        return f'name the module without .py: "{spec.replace(".py:", ":")}".'
    return f"no module {module!r}: {_as_path(module, base)}.py does not exist, and no such package is installed."


def source_fingerprint(spec: str, base: Path) -> str:
    """A hash of the module's source and of the local modules that it imports."""
    module, _, name = spec.partition(":")
    package = module.partition(".")[0]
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


def user_folder() -> Path:
    """The folder from which the user's modules are being served."""
    return _FINDER.folder


def user_modules() -> list[ModuleType]:
    """The modules loaded from the current scenario's folder, which other processes cannot import."""
    return [sys.modules[name] for name in sorted(_FINDER.served) if name in sys.modules]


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


def _local_spec(package: str, folder: Path) -> ModuleSpec | None:
    if package in _RESERVED:
        return None
    if not (_source_file(package, folder) or (folder / package).is_dir()):
        return None
    sys.path_importer_cache.pop(str(folder), None)
    spec = PathFinder.find_spec(package, [str(folder)])
    if spec is None or spec.has_location:
        return spec
    # As in Python itself, a folder without __init__.py yields to an installed package.
    installed = _installed_spec(package)
    if installed and installed.has_location:
        return None
    spec.submodule_search_locations = [str(folder / package)]
    return spec


def _installed_spec(package: str) -> ModuleSpec | None:
    specs = (finder.find_spec(package, None) for finder in sys.meta_path if finder is not _FINDER)
    return next(filter(None, specs), None)


def _in_site_packages(path: Path) -> bool:
    return not {"site-packages", "dist-packages"}.isdisjoint(path.parts)


def _is_library(package: str) -> bool:
    if package in _FINDER.served:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in _RESERVED or _in_site_packages(Path(file or ""))


def _forget(packages: set[str]) -> None:
    for name in [name for name in sys.modules if name.partition(".")[0] in packages]:
        del sys.modules[name]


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
        if not name or name in found or name.partition(".")[0] in _RESERVED:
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
    kind = type(part)
    return nullcontext() if kind.__module__.startswith("fedsemi.") else users_code(f"the plug-in {kind.__name__}")
