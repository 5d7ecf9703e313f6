"""The training run on disk: a snapshot of each round, and what the server keeps to itself."""

from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from fedsemi.core.errors import AuditError, DivergedError
from fedsemi.core.files import write_atomically
from fedsemi.core.insertion import round_name
from fedsemi.simulator.system import State, System

_PARTS = ("server-state", "snapshots")


def is_whole(path: Path) -> bool:
    """Opening a safetensors file checks its length against its header, and reads no tensor."""
    try:
        with safe_open(path, "numpy"):
            return True
    except (FileNotFoundError, SafetensorError):
        return False


class Checkpoints:
    def __init__(self, run_folder: Path, system: System) -> None:
        self._folder, self._system = run_folder, system
        self._latest: State | None = None

    def rounds_saved(self) -> int:
        """How many whole states there are without a gap, the initial one included. The rest are trained again."""
        count = 0
        while all(is_whole(self._path(part, count)) for part in _PARTS):
            count += 1
        return count

    def save(self, state: State) -> None:
        memories = {"mechanism": state.mechanism, "optimiser": state.optimiser}
        hidden = {f"{part}.{name}": tensor for part, memory in memories.items() for name, tensor in memory.items()}
        if not all(tensor.isfinite().all() for tensor in (state.parameters, *hidden.values())):
            raise DivergedError.at(f"the global model after round {state.round}")
        # Even an empty state has its file, so that a lost one is never taken for empty.
        for part, tensors in zip(_PARTS, (hidden, self._system.model.named(state.parameters[0])), strict=True):
            copies = {name: tensor.cpu().clone() for name, tensor in tensors.items()}
            write_atomically(self._path(part, state.round), save(copies))

    def state_after(self, round_: int) -> State:
        if self._latest is None or self._latest.round != round_:
            self._latest = self._load(round_)
        return self._latest

    def _load(self, round_: int) -> State:
        hidden = self._read("server-state", round_)
        mechanism, optimiser = (
            {name.removeprefix(part): tensor for name, tensor in hidden.items() if name.startswith(part)}
            for part in ("mechanism.", "optimiser.")
        )
        return State(round_, self._system.model.flat(self._read("snapshots", round_))[None], mechanism, optimiser)

    def copy_from(self, other_folder: Path, rounds: int) -> None:
        """Take over the rounds of a run that trained the same system."""
        for part in _PARTS:
            for path in (self._path(part, round_) for round_ in range(rounds + 1)):
                write_atomically(path, (other_folder / part / path.name).read_bytes())

    def _read(self, part: str, round_: int) -> dict[str, Tensor]:
        path = self._path(part, round_)
        try:
            return {name: tensor.to(self._system.device, copy=True) for name, tensor in load_file(path).items()}
        except SafetensorError:
            raise AuditError(f"{path} is damaged. Repeat the command to train it again.") from None

    def _path(self, part: str, round_: int) -> Path:
        return self._folder / part / f"{round_name(round_)}.safetensors"
