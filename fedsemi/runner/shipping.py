"""Sending an experiment to Ray actors, which may share no file system with this process and have other devices."""

import io
import pickle
import sys
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import ray
import torch
from torch.utils.weak import WeakIdKeyDictionary

from fedsemi.core.usercode import user_folder, user_modules

# A tensor this large goes into the object store by itself: once for all experiments, and once for each node.
_SHARED_BYTES = 2**20


@dataclass(frozen=True)
class Parcel:
    pickled: bytes
    tensors: list[Any]
    """Arrays, or references to them in the object store."""
    folder: Path
    code: dict[str, bytes]
    """The user's source files, by their paths within `folder`."""


class Packer:
    def __init__(self) -> None:
        self._stored = WeakIdKeyDictionary()

    def pack(self, experiment: object) -> Parcel:
        tensors: dict[int, tuple[int, torch.Tensor]] = {}

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, item: object) -> int | None:
                if type(item) is not torch.Tensor:
                    return None
                return tensors.setdefault(id(item), (len(tensors), item))[0]

        buffer = io.BytesIO()
        Pickler(buffer).dump(experiment)
        packed = [self._packed(tensor) for _, tensor in tensors.values()]
        return Parcel(buffer.getvalue(), packed, user_folder(), _user_code())

    def _packed(self, tensor: torch.Tensor) -> Any:
        # NumPy has no bfloat16.
        if tensor.nbytes < _SHARED_BYTES or tensor.dtype == torch.bfloat16:
            return tensor.detach().to("cpu", copy=True)
        if tensor not in self._stored:
            self._stored[tensor] = ray.put(tensor.detach().cpu().contiguous().numpy())
        return self._stored[tensor]


class Unpacker:
    """An actor's side. On a CPU, large tensors are read in place from the object store."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._fetched: dict[Any, torch.Tensor] = {}
        self._code: dict[str, bytes] = {}
        self._scratch = tempfile.TemporaryDirectory(prefix="fedsemi-code-")

    def unpack(self, parcel: Parcel) -> Any:
        self._install(parcel)
        wanted = [item for item in parcel.tensors if isinstance(item, ray.ObjectRef)]
        self._fetched = {reference: self._fetched[reference] for reference in wanted if reference in self._fetched}
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "The given NumPy array is not writable")
            for reference in set(wanted) - set(self._fetched):
                self._fetched[reference] = torch.from_numpy(ray.get(reference)).to(self._device)
        tensors = [
            self._fetched[item] if isinstance(item, ray.ObjectRef) else item.to(self._device) for item in parcel.tensors
        ]

        class Unpickler(pickle.Unpickler):
            def persistent_load(self, place: int) -> torch.Tensor:
                return tensors[place]

        return Unpickler(io.BytesIO(parcel.pickled)).load()

    def _install(self, parcel: Parcel) -> None:
        if not parcel.code or parcel.code == self._code:
            return
        self._code, folder = parcel.code, parcel.folder
        # The folder itself is better where it can be seen: the code may read data files beside it.
        if not all(
            (folder / name).is_file() and (folder / name).read_bytes() == source for name, source in parcel.code.items()
        ):
            folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
            for name, source in parcel.code.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(source)
        packages = {Path(name).parts[0].removesuffix(".py") for name in parcel.code}
        for name, module in list(sys.modules.items()):
            if name.partition(".")[0] in packages and not str(getattr(module, "__file__", "")).startswith(sys.prefix):
                del sys.modules[name]
        sys.path.insert(0, str(folder))


def _user_code() -> dict[str, bytes]:
    """The packages that the user's code has loaded, whole, and the modules beside them, which it may load later."""
    if not (modules := user_modules()):
        return {}
    folder = user_folder()
    packages = {folder / module.__name__ for module in modules if "." not in module.__name__}
    paths = [*folder.glob("*.py"), *(path for package in packages for path in package.rglob("*.py"))]
    return {path.relative_to(folder).as_posix(): path.read_bytes() for path in sorted(paths)}
