"""What the observer expects of a round's sum, knowing the scenario but no client's data.

The sum is counted in units: clipped client updates, or under DP-SGD clipped negative gradients. This guides the
score alone. If it is off, the bound is weaker, never wrong.
"""

from dataclasses import dataclass

from fedsemi.simulator.mechanisms.record import RecordLevel
from fedsemi.simulator.optimisers import Memory
from fedsemi.simulator.system import System

# Even a cohort that is the same in every trial varies: its clients shuffle, and their models differ.
_LEAST_VARYING = 0.1


@dataclass(frozen=True)
class RoundLaw:
    """The honest sum has mean `honest`·μ and covariance `spread`·Σ + `mean_spread`·μμᵀ + `noise`·I."""

    honest: float
    spread: float
    mean_spread: float
    noise: float
    gain: float
    """From the server's mean update to the sum."""
    canary_units: float = 1.0
    """How often the canary is expected to enter the sum."""

    @classmethod
    def of(cls, system: System, memory: Memory) -> "RoundLaw":
        sampler, mechanism = system.sampler, system.mechanism
        replying = 1 - sampler.dropout
        if sampler.scheme == "poisson":
            clients = sampler.expected_replies
            count_variance = varying = clients * (1 - sampler.rate * replying)
        else:
            clients = (sampler.size - 1) * replying
            count_variance = clients * sampler.dropout
            varying = clients * (1 - sampler.rate * replying) if sampler.scheme == "fixed" else count_variance
        if not isinstance(mechanism, RecordLevel):
            spread = max(varying, _LEAST_VARYING * max(clients, 1))
            return cls(clients, spread, count_variance, mechanism.noise_variance(memory), mechanism.divisor)

        schedule, rows = system.local.schedule, int(mechanism.client_rows[mechanism.hosts[0]])
        steps, rate = schedule.steps(rows), schedule.sample_rate(rows)
        records = steps * rate * rows
        resampled = (clients + 1) * records * (1 - rate)
        drawn_host = sampler.scheme != "cyclic" and len(mechanism.hosts) > 1 and not system.scenario.sampled
        between_clients = (varying + drawn_host) * records * steps * rate
        privacy = mechanism.step_privacy
        return cls(
            honest=(clients + 1) * records,
            spread=max(resampled + between_clients, _LEAST_VARYING * records),
            mean_spread=resampled + count_variance * records**2,
            noise=(clients + 1) * steps * (privacy.noise_multiplier * privacy.clip_norm) ** 2,
            gain=mechanism.divisor * rate * rows / system.local.learning_rate,
            canary_units=steps * rate,
        )
