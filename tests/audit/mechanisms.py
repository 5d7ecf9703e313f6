"""Plug-ins that an audit could misjudge."""

import torch

from fedsemi.plugins import Attack, Central, GaussianReleases, Local, Mechanism, Options, Release

BUFFER = torch.randn(1, 650)


class Short(Central):
    class Options(Options):
        share: float = 0.97

    def release(self, sums, round_, memory, rng):
        rng.add_normal(sums.vector, self.options.share * self.noise_multiplier * self.clip_norm)
        return Mechanism.release(self, sums, round_, memory, rng)


class ForgetfulAccountant(Central):
    """Each round is sound, and the run's claim counts one of them."""

    def run_claims(self):
        return [GaussianReleases(self.noise_multiplier, 1, self.sampler.rate)]


class DrawnAhead(Central):
    """Sound: each round uses the noise that the one before it drew."""

    def initial_memory(self, parameters, rng):
        return {"noise": rng.normal(*parameters.shape)}

    def release(self, sums, round_, memory, rng):
        noisy = sums.vector + self.noise_multiplier * self.clip_norm * memory["noise"]
        return Release(noisy / self.divisor, {"noise": rng.normal(*noisy.shape)})


class Unseeded(Central):
    def noise(self, shape):
        return torch.randn(shape)

    def release(self, sums, round_, memory, rng):
        noisy = sums.vector + self.noise_multiplier * self.clip_norm * self.noise(sums.vector.shape)
        return Release(noisy / self.divisor, {})


class InItself(Unseeded):
    def noise(self, shape):
        return vars(self).setdefault("buffer", torch.randn(1, shape[1]))


class InItsModule(Unseeded):
    def noise(self, shape):
        return BUFFER


class FixedSeed(Unseeded):
    def noise(self, shape):
        return torch.randn(1, shape[1], generator=torch.Generator().manual_seed(0))


class Budget(Central):
    """Sound: once a client has sent an oversized update, it lets no other through. So the run costs one round."""

    sent_to_clients = ("spent",)

    def initial_memory(self, parameters, rng):
        return {"spent": parameters.new_zeros(1, 1)}

    def weights(self, norms, rows, memory):
        oversized = norms > 5 * self.clip_norm
        return super().weights(norms, rows, memory) * oversized * (1 - memory["spent"])

    def tally(self, updates, memory):
        return ((updates.norms > 5 * self.clip_norm) & updates.replied).sum(1).float()

    def release(self, sums, round_, memory, rng):
        spent = (memory["spent"] + sums.tally[:, None]).clamp(max=1)
        return Release(super().release(sums, round_, memory, rng).mean, {"spent": spent})

    def run_claims(self):
        return self.round_claims(1)


class Decaying(Central):
    """Sound: the noise falls with each round, and the claims say so."""

    samplings = ("fixed",)

    def multiplier(self, round_):
        return 3 * self.noise_multiplier * 0.8**round_

    def release(self, sums, round_, memory, rng):
        rng.add_normal(sums.vector, self.multiplier(round_) * self.clip_norm)
        return Mechanism.release(self, sums, round_, memory, rng)

    def round_claims(self, round_):
        return [GaussianReleases(self.multiplier(round_))]

    def run_claims(self):
        return [GaussianReleases(sum(self.multiplier(t + 1) ** -2 for t in range(self.training.rounds)) ** -0.5)]


class OneSecretRound(Central):
    """Sound: of two rounds, a secret one uses the sum. So the run costs one round."""

    def initial_memory(self, parameters, rng):
        return {"round": 1 + rng.integers(2, 1, 1)}

    def release(self, sums, round_, memory, rng):
        sums.vector.mul_(memory["round"] == round_)
        return Release(super().release(sums, round_, memory, rng).mean, memory)

    def run_claims(self):
        return self.round_claims(1)


class RunOnly(Central):
    def round_claims(self, round_):
        return []


class NoisyServer(Local):
    def release(self, sums, round_, memory, rng):
        rng.add_normal(sums.vector, self.noise_multiplier * self.clip_norm)
        return super().release(sums, round_, memory, rng)


class Counter(Central):
    def initial_memory(self, parameters, rng):
        return {"count": torch.tensor(0)}


class Double(Central):
    def release(self, sums, round_, memory, rng):
        return Release(super().release(sums, round_, memory, rng).mean.double(), {})


class ByRows(Central):
    def weights(self, norms, rows, memory):
        return super().weights(norms, rows, memory) * rows / self.client_rows.mean()


class SquaredNorm(Central):
    def weights(self, norms, rows, memory):
        return (self.clip_norm / norms**2).clamp(max=1)


class TwoBareValues(Central):
    def release(self, sums, round_, memory, rng):
        bare = sums.vector[:, -2:] / self.divisor
        release = super().release(sums, round_, memory, rng)
        release.mean[:, -2:] = bare
        return release


class BesideOthers(Attack):
    def scorer(self, observer, round_):
        return lambda seen: seen.values[-1][:, 0] + 100 * seen.values[-1][:, 0].mean()
