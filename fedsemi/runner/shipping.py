"""Sending an experiment to Ray actors, which may share no file system with this process and have other devices."""

import io
import pickle
import tempfile
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import cloudpickle
import ray
import torch
from torch.utils.weak import WeakIdKeyDictionary

from fedsemi.core.usercode import import_from, user_sources

# A tensor this large goes into the object store by itself: once for all experiments, and once for each node.
_SHARED_BYTES = 2**20


@dataclass(frozen=True)
class Parcel:
    pickled: bytes
    tensors: list[Any]
    """Arrays, or references to them in the object store."""
    folder: Path
    code: dict[Path, bytes]
    """The user's source files, by their paths within `folder`."""


class Packer:
    def __init__(self) -> None:
        self._stored, self._frozen = WeakIdKeyDictionary(), WeakIdKeyDictionary()

    def pack(self, experiment: object) -> Parcel:
        tensors: dict[int, tuple[int, torch.Tensor]] = {}
        frozen = self._frozen

        class Pickler(cloudpickle.Pickler):
            def persistent_id(self, item: object) -> int | None:
                if type(item) is not torch.Tensor:
                    return None
                return tensors.setdefault(id(item), (len(tensors), item))[0]

            def reducer_override(self, item: Any) -> Any:
                # A parameter's own pickle makes a new tensor each time, and frozen weights would be stored anew.
                if type(item) is torch.nn.Parameter and not item.requires_grad:
                    return torch.nn.Parameter, (frozen.setdefault(item, item.data), False)
                return super().reducer_override(item)

        buffer = io.BytesIO()
        Pickler(buffer).dump(experiment)
        packed = [self._packed(tensor) for _, tensor in tensors.values()]
        return Parcel(buffer.getvalue(), packed, *user_sources())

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
        self._installed: tuple[Path, dict[Path, bytes]] = Path(), {}
        self._scratch = tempfile.TemporaryDirectory(prefix="fedsemi-code-")

    def unpack(self, parcel: Parcel) -> Any:
        if parcel.code and (parcel.folder, parcel.code) != self._installed:
            self._install(parcel.folder, parcel.code)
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

    def _install(self, folder: Path, code: dict[Path, bytes]) -> None:
        """Not by `runtime_env`, which takes local files only as Ray starts, and so neither a caller's Ray nor an edit.

        Nor by pickling modules by value, which misses the imports inside their functions.
        """
        self._installed = folder, code
        # The folder itself is better where it can be seen: the code may read data files beside it.
        if not all((folder / name).is_file() and (folder / name).read_bytes() == code[name] for name in code):
            folder = Path(tempfile.mkdtemp(dir=self._scratch.name))
            for name, source in code.items():
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                (folder / name).write_bytes(source)
        import_from(folder, {name.parts[0].removesuffix(".py") for name in code})
