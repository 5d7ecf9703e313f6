"""The built-in system's trunk on disk: a snapshot of each round, and what the server keeps to itself."""

from pathlib import Path

from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from fedsemi.errors import AuditError, DivergedError
from fedsemi.simulator.system import State, System
from fedsemi.files import write_atomically
from fedsemi.result import insertion_name

_PARTS = ("server-state", "snapshots")


class Trunk:
    def __init__(self, run_folder: Path, system: System) -> None:
        self._folder, self._system = run_folder, system

    def rounds_saved(self) -> int:
        """How many states there are without a gap, the initial one included."""
        count = 0
        while self._path("snapshots", count).exists():
            count += 1
        return count

    def save(self, state: State) -> None:
        memories = {"mechanism": state.mechanism, "optimiser": state.optimiser}
        hidden = {f"{part}.{name}": tensor for part, memory in memories.items() for name, tensor in memory.items()}
        if not all(tensor.isfinite().all() for tensor in (state.parameters, *hidden.values())):
            raise DivergedError.at(f"the global model after round {state.round}")
        # The snapshot comes last, so a round that has one is whole.
        for part, tensors in zip(_PARTS, (hidden, self._system.model.named(state.parameters[0])), strict=True):
            if tensors:
                copies = {name: tensor.cpu().clone() for name, tensor in tensors.items()}
                write_atomically(self._path(part, state.round), save(copies))

    def state_after(self, round_: int) -> State:
        hidden = self._read("server-state", round_) if self._path("server-state", round_).exists() else {}
        mechanism, optimiser = (
            {name.removeprefix(part): tensor for name, tensor in hidden.items() if name.startswith(part)}
            for part in ("mechanism.", "optimiser.")
        )
        return State(round_, self._system.model.flat(self._read("snapshots", round_))[None], mechanism, optimiser)

    def copy_from(self, other_folder: Path) -> None:
        """Take over the rounds of a run that trained the same system."""
        for part in _PARTS:
            for path in sorted((other_folder / part).glob("round-*.safetensors")):
                write_atomically(self._folder / part / path.name, path.read_bytes())

    def _read(self, part: str, round_: int) -> dict[str, Tensor]:
        path = self._path(part, round_)
        try:
            return {name: tensor.to(self._system.device, copy=True) for name, tensor in load_file(path).items()}
        except SafetensorError:
            snapshot = self._path("snapshots", round_)
            raise AuditError(
                f"{path} is damaged. Delete {snapshot} and repeat the command to train it again."
            ) from None

    def _path(self, part: str, round_: int) -> Path:
        return self._folder / part / f"{insertion_name(round_)}.safetensors"
