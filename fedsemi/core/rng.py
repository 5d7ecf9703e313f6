"""Named random streams on a torch device."""

from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedsemi.core.seeds import stream

# Where the Mersenne Twister's words lie in a CPU generator's state, counted in 64-bit fields.
_TWISTER = slice(3, 3 + 624)
_SEEDED_STATE = torch.Generator().manual_seed(0).get_state().numpy()
# So many values stay in a CPU's cache between being drawn and being added.
_CACHED_NORMALS = 2**17


class Rng:
    """The stream with this name. Equal names give equal draws on the same kind of device."""

    def __init__(self, device: torch.device, seed: int, *name: str | int) -> None:
        self.device, self._seed, self._name = device, seed, name

    def child(self, *name: str | int) -> "Rng":
        """An independent stream, the same however much of this one has been drawn."""
        return type(self)(self.device, self._seed, *self._name, *name)

    @cached_property
    def generator(self) -> torch.Generator:
        generator, entropy = torch.Generator(self.device), stream(self._seed, *self._name)
        if self.device.type != "cpu":
            return generator.manual_seed(int(entropy.generate_state(1, np.uint64)[0]))
        # manual_seed keeps 32 bits, so among 10^5 streams two would share all their noise.
        state = _SEEDED_STATE.copy()
        state.view(np.uint64)[_TWISTER] = np.random.PCG64(entropy).random_raw(624) >> np.uint64(32)
        return generator.set_state(torch.from_numpy(state))

    def normal(self, *shape: int) -> Tensor:
        return torch.randn(shape, generator=self.generator, device=self.device, dtype=torch.float32)

    def add_normal(self, values: Tensor, deviation: float) -> None:
        """In place."""
        for piece in values.view(-1).split(_CACHED_NORMALS if values.is_cpu else max(values.numel(), 1)):
            piece.add_(self.normal(len(piece)), alpha=deviation)

    def uniform(self, *shape: int) -> Tensor:
        """In double precision, so that small probabilities are met and sort keys do not tie."""
        return torch.rand(shape, generator=self.generator, device=self.device, dtype=torch.float64)

    def integers(self, high: int, *shape: int) -> Tensor:
        return torch.randint(high, shape, generator=self.generator, device=self.device)

    def seed(self) -> int:
        """For code that draws from a generator of its own."""
        return int(self.integers(2**62))

    def poisson_subsets(self, sizes: Tensor, rates: Tensor) -> tuple[Tensor, Tensor]:
        """For each row, keep each of `sizes[row]` items with probability `rates[row]`.

        Returns the items and a mask of those that are not padding. Drawing the gaps between kept items
        costs in proportion to the sample, not to the population.
        """
        expected = float((sizes * rates).max())
        width = int(expected + 4 * expected**0.5) + 2
        log_skip = torch.log1p(-rates.double())[:, None]
        places = torch.zeros(len(sizes), 1, dtype=torch.float64, device=self.device)
        while (places[:, -1] < sizes).any():
            gaps = self.uniform(len(sizes), width).neg_().log1p_().div_(log_skip).floor_().add_(1)
            places = torch.cat([places, gaps.cumsum_(1).add_(places[:, -1:])], 1)
        kept = places[:, 1:] <= sizes[:, None]
        kept = kept[:, : max(int(kept.sum(1).max()), 1)]
        return torch.where(kept, places[:, 1 : 1 + kept.shape[1]] - 1, 0).long(), kept
