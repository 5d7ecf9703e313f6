"""The training run on disk: snapshots of its rounds, and what the server keeps to itself."""

import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save
from torch import Tensor

from fedsemi.core.errors import AuditError, DivergedError
from fedsemi.core.files import atomic_file, write_atomically
from fedsemi.core.insertion import round_name
from fedsemi.simulator.system import State, System

_PARTS = ("server-state", "snapshots")
# Past this, a run keeps only some of its rounds.
_MOST_BYTES = 4 * 2**30


def kept_rounds(rounds: int, state_bytes: int) -> list[int]:
    """All that fit, evenly spaced. The first and the last are always kept."""
    every = math.ceil(rounds / max(_MOST_BYTES // state_bytes - 1, 1))
    return [*range(0, rounds, every), rounds]


def is_whole(path: Path) -> bool:
    """Opening a safetensors file checks its length against its header, and reads no tensor."""
    try:
        with safe_open(path, "numpy"):
            return True
    except (FileNotFoundError, SafetensorError):
        return False


class Checkpoints:
    def __init__(
        self,
        run_folder: Path,
        system: System,
        kept: Sequence[int] | None = None,
        train_again: Callable[[State, int], State] | None = None,
    ) -> None:
        """By default every round is kept. `train_again` leads from a state to that after a later round."""
        self._folder, self._system, self._train_again = run_folder, system, train_again
        self._kept = range(system.mechanism.training.rounds + 1) if kept is None else kept
        self._latest: State | None = None

    def last_saved(self) -> int | None:
        """The round up to which the kept states are whole, without a gap. The rest are trained again."""
        last = None
        for round_ in self._kept:
            if not all(is_whole(self._path(part, round_)) for part in _PARTS):
                break
            last = round_
        return last

    def save(self, state: State) -> None:
        memories = {"mechanism": state.mechanism, "optimiser": state.optimiser}
        hidden = {f"{part}.{name}": tensor for part, memory in memories.items() for name, tensor in memory.items()}
        if not all(tensor.isfinite().all() for tensor in (state.parameters, *hidden.values())):
            raise DivergedError.at(f"the global model after round {state.round}")
        if state.round not in self._kept:
            return
        # Even an empty state has its file, so that a lost one is never taken for empty.
        for part, tensors in zip(_PARTS, (hidden, self._system.model.named(state.parameters[0])), strict=True):
            content = save({name: tensor.to("cpu", copy=True) for name, tensor in tensors.items()})
            write_atomically(self._path(part, state.round), content)

    def state_after(self, round_: int) -> State:
        saved = round_ if round_ in self._kept else max(kept for kept in self._kept if kept < round_)
        if self._latest is None or not saved <= self._latest.round <= round_:
            self._latest = None
            self._latest = self._load(saved)
        if self._latest.round < round_:
            assert self._train_again is not None
            self._latest = self._train_again(self._latest, round_)
        return self._latest

    def _load(self, round_: int) -> State:
        hidden = {
            name: tensor.to(self._system.device, copy=True)
            for name, tensor in self._read("server-state", round_).items()
        }
        mechanism, optimiser = (
            {name.removeprefix(part): tensor for name, tensor in hidden.items() if name.startswith(part)}
            for part in ("mechanism.", "optimiser.")
        )
        parameters = self._system.model.flat(self._read("snapshots", round_)).to(self._system.device)
        return State(round_, parameters[None], mechanism, optimiser)

    def copy_from(self, other_folder: Path) -> None:
        """Take over the rounds of a run that trained the same system."""
        for part in _PARTS:
            for path in (self._path(part, round_) for round_ in self._kept):
                with (other_folder / part / path.name).open("rb") as source, atomic_file(path) as target:
                    shutil.copyfileobj(source, target)

    def _read(self, part: str, round_: int) -> dict[str, Tensor]:
        """Tensors that are backed by the file."""
        path = self._path(part, round_)
        try:
            return load_file(path)
        except SafetensorError:
            raise AuditError(f"{path} is damaged. Repeat the command to train it again.") from None

    def _path(self, part: str, round_: int) -> Path:
        return self._folder / part / f"{round_name(round_)}.safetensors"
