"""What is wrong with an app's DP-SGD, and what its audit could have missed."""

import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np

from fedsemi.apps.dpsgd.claims import last_of, reported_by
from fedsemi.apps.dpsgd.draws import CLEARLY, ClientSteps
from fedsemi.apps.dpsgd.protocol import NO_CLIENT, Opening, ScannedStep, Source, Watched
from fedsemi.core.grouping import grouped
from fedsemi.core.records import Claim, Finding
from fedsemi.stats.accounting import GaussianReleases

# Where fewer of a client's steps than this share are composed, the audit says little of the run.
_ENOUGH = 0.9
_UNLIKELY = 1e-6
_FIX_SAMPLING = "List each record once, and train on the loader that make_private returns, with poisson_sampling=True."
_SAMPLERS = {
    "favours": "Your sampler or data set favours one record: a batch holds it {rate:.3g} times on average",
    "repeats": "A batch may hold a record several times: it is drawn with replacement, or listed more than once",
    "fixed-size": "Your batches have a fixed size, as shuffled ones do",
    "reseeded": "Your sampler draws the same batches in several epochs, as when its seed is set in each round",
    "scheduled": "Your batches are not seen to be drawn afresh in each step",
}


@dataclass(frozen=True)
class Diagnosis:
    claim: Claim
    watched: Watched
    host: int
    client: ClientSteps
    round: int | None
    """That the claim is tested on."""
    openings: tuple[Opening, Opening]
    unsteady: str | None
    """A setting of the optimiser that is another at the same step of another run."""
    shift_at: Callable[[int], float]
    """Measures one step's more closely than the scan."""

    def findings(self, refuted: bool, bound: float) -> Iterator[Finding]:
        least = f"{math.floor(100 * bound) / 100:.2f}"
        causes, seeds = [*self._sampling(), *self._mechanism(refuted)], list(self._seeds())
        # A seed that is set within a round refutes through the trials, whatever the accounting.
        unexplained = refuted and not causes and not self._repeats_noise and bound > (self.claim.epsilon or 0)
        yield from (*self._accounting(least, unexplained), *causes, *seeds, *self._neighbours())

    @property
    def doubt(self) -> str | None:
        steps, measured = self.client.steps, self.client.measured
        if self.watched.unprotected:
            name, round_ = next(iter(self.watched.unprotected.items()))
            return (
                f"In round {round_} a client changed {name!r} other than by the steps of an Opacus optimiser, which "
                "are all that this audit replays. If its records took part in that, no ε holds. Change weights only "
                "through the optimiser that make_private returns, keep frozen batch norms in eval mode, and compress "
                "replies in a mod."
            )
        if self.unsteady:
            return (
                f"Your optimiser's {self.unsteady} changes with a client's batches or noise, and replays take it as "
                "given. If it is worked out from records, as from their loss or gradients, it shows in the weights, "
                "and no ε holds. Set it by the round or the step alone."
            )
        if self.client.is_a_sample:
            return (
                "A client's data is drawn or changed at random before a DataLoader gets it, so how often a step holds "
                "a record cannot be measured. Give make_private the same data in each round, and let its loader sample."
            )
        if len(measured) < _ENOUGH * len(steps):
            return (
                f"Of a client's {len(steps):,} steps, {len(steps) - len(measured):,} are left out: their rows came "
                "from no DataLoader over its data, or were more or fewer than its batch, so how often they hold a "
                "record cannot be measured. Step on the batches of make_private's loader as they come. Where a "
                "record gives several rows, each is clipped alone, and the accountant's ε does not hold."
            )
        if not all(step.fit.clipped for step in steps):
            return (
                "Nothing clips a record's gradient, so the canary was no longer than those that your data gives. If "
                "no data can give a longer one, the claim may hold."
            )
        if self._repeats_noise:
            return "Several steps draw the same noise, which replays of one step cannot show. See the findings."
        if self.round is None and len(self._same) < len(measured):
            return (
                f"A client's data changes between rounds, so only {len(self._same):,} of its {len(steps):,} steps are "
                "known to be on the same records, and only those are composed. An altered record cannot be told from "
                "a new one. Load the same data in each round, and augment it in the data set's __getitem__. If each "
                'record serves one round, set privacy.covers = "round".'
            )
        return None

    def notes(self) -> Iterator[str]:
        steps, rounds = self.client.steps, len({step.round for step in self.client.steps})
        yield (
            f"The audit is of a record on partition {self.host}, which seemed to leak most. That client takes "
            f"{len(steps):,} steps in {_counted(rounds, 'round')}."
        )
        if any(len(source.records.digests) < source.records.size for source in self._same.values()):
            yield "Some of its records are equal. If they are copies of one, the claim is for each copy alone."
        if not all(step.probed for step in steps):
            yield "Its optimiser runs code of your own, so each probe takes a fork, and only some steps are composed."

    @cached_property
    def _same(self) -> dict[int, Source]:
        return self.client.on_same_records(self.round)

    def _accounting(self, least: str, unexplained: bool) -> Iterator[Finding]:
        if self.claim.covers != "run" or self.claim.epsilon is None:
            return
        steps, reports = self.client.overlapping, reported_by(self.watched, self.host)
        rounds = len({self.client.steps[number].round for number in steps})
        spend = f"its {_counted(rounds, 'round')} spend{'s' * (rounds == 1)} at least {least}"
        # The server may account for the run, whatever its clients' engines say of a round.
        lasts = [last_of(found) for found in (reports, self.watched.reported.get(NO_CLIENT)) if found]
        last = max(lasts, key=lambda one: one.steps, default=None)
        if last and last.steps < len(steps) and (self.claim.source == "app" or unexplained):
            counts = f"{last.steps:,} steps, and a client takes {len(steps):,}"
            # By round, since code may ask after each epoch. One that is carried over knows of more each time.
            asked = list({one.round: one.steps for one in reports if not one.is_target}.values())
            if last.is_target:
                message = (
                    f"Your code calibrates its noise for ε = {last.epsilon:.2f} over {counts}; {spend}. Calibrate "
                    "once, for the epochs of all rounds together."
                )
            elif len(asked) > 1 and all(one < later for one, later in pairwise(asked)):
                message = (
                    f"Your code last asks its accountant for ε after {counts}. It then gets {last.epsilon:.2f}; "
                    f"{spend}. Ask after training, or state the claim as privacy.epsilon."
                )
            else:
                when = "after each round" if sum(not one.is_target for one in reports) >= rounds > 1 else "at the end"
                message = (
                    f"Your code reports {last.epsilon:.2f} {when}; {spend}. Its accountant knows of {counts}, as when "
                    "a PrivacyEngine is made anew in each round. Keep engine.accountant.history in context.state, and "
                    "put it back before training."
                )
            yield Finding(kind="accounting", message=message)
        elif unexplained:
            yield Finding(
                kind="accounting",
                message=f"The claim is ε = {self.claim.epsilon:.2f}, and a client takes {len(steps):,} steps; {spend}. "
                "Account for all of them with one accountant, and size the noise for that.",
            )

    def _sampling(self) -> Iterator[Finding]:
        """Only where the claim counts on sampling: a large enough ε holds for any."""
        if self.claim.epsilon is None or not self._same:
            return
        steps = self.client.steps
        number = max(self._same, key=lambda number: (bool(self._same[number].draws.fault), self._excess(number)))
        draws, told = self._same[number].draws, steps[number].accounted_rate
        fault = draws.fault or ("reseeded" if self._repeats_batches else None)
        if not fault and self._excess(number) <= CLEARLY:
            return
        probed = [at for at in self._same if steps[at].probed]
        if not probed or not math.isfinite(exact := self.shift_at(probed[0])):
            return
        scanned = np.array([_shift(steps[at]) for at in probed])
        shift = exact * float(np.sqrt(np.mean(scanned**2))) / max(scanned[0], 1e-9) / CLEARLY**0.5
        if not fault:
            spent = GaussianReleases(1 / max(shift, 1e-6), len(self._same), min(draws.rate, 1.0))
            cause = f"Your sampler draws a record at a rate of {draws.rate:.3g}, and its accountant is told {told:.3g}."
            fix = "Train on the loader that make_private returns, and leave its rate as it is."
        else:
            turns = len(self._same) * (draws.rate if draws.independent != "batches" or fault == "reseeded" else 1)
            spent = GaussianReleases(1 / max(shift * max(draws.rate, draws.copies), 1e-6), max(round(turns), 1))
            accounted = f" at a rate of {told:.3g}" if told else ""
            cause = f"{_SAMPLERS[fault].format(rate=draws.rate)}. The claim counts on Poisson sampling{accounted}."
            fix = "Leave its generator unseeded." if fault == "reseeded" else _FIX_SAMPLING
        if (epsilon := spent.epsilon(self.claim.delta)) > self.claim.epsilon:
            size = f"ε may be about {epsilon:.3g}, where {self.claim.epsilon:.3g} is claimed."
            yield Finding(kind="sampling", message=f"{cause} As they are drawn, {size} {fix}")

    def _excess(self, number: int) -> float:
        told = self.client.steps[number].accounted_rate
        return self._same[number].draws.rate / told if told else 0.0

    def _mechanism(self, refuted: bool) -> Iterator[Finding]:
        steps = {number: step for number, step in enumerate(self.client.steps) if step.probed}
        number = max(steps, key=lambda number: _shift(steps[number]) * (steps[number].setting or 1))
        step = steps[number]
        assert step.probed is not None
        if not step.fit.clipped:
            message = "A record's gradient is not clipped: one eight times as long moves the model that much further."
            yield Finding(kind="sensitivity", message=f"{message} Lower max_grad_norm to about the gradients' length.")
        elif refuted and (shift := self.shift_at(number)) * (step.setting or 1) > CLEARLY:
            length, meant = step.probed.sensitivity, step.clip_setting
            if length > CLEARLY * meant:
                yield Finding(
                    kind="sensitivity",
                    message=f"A record's gradient is clipped to a length of {length:.3g}, and the noise is sized for "
                    f"{meant:.3g}. Use one max_grad_norm for both; under ghost clipping the model keeps its own.",
                )
            elif step.setting or math.isinf(shift):
                yield Finding(
                    kind="noise",
                    message=f"In round {step.round} the noise is {1 / shift:.3g} times the clip norm, and the "
                    f"optimiser's noise_multiplier is {step.setting:.3g}. Add all the noise that is accounted for.",
                )

    @cached_property
    def _repeats_noise(self) -> bool:
        drawn = Counter(step.probed.noise for step in self.client.steps if step.probed and step.probed.noise)
        return max(drawn.values(), default=0) > 1

    @cached_property
    def _repeats_batches(self) -> bool:
        epochs = grouped((one for one in self._same.values() if not one.draws.exact), lambda source: source.epoch)
        drawn = [tuple(index for one in epoch for index in one.first) for epoch in epochs.values()]
        drawn = [one for one, epoch in zip(drawn, epochs.values(), strict=True) if _is_unlikely(one, epoch[0])]
        return len(set(drawn)) < _ENOUGH * len(drawn)

    def _seeds(self) -> Iterator[Finding]:
        first, second = self.openings
        source = self.client.steps[0].source
        if first.noise and first.noise == second.noise:
            yield Finding(
                kind="fixed-seed",
                message="Two starts of your code draw the same noise, so its seed is fixed in the source or the "
                "config. Whoever knows it can subtract the noise. Seed neither torch nor the noise_generator in a "
                "client; give what must repeat a torch.Generator of its own.",
            )
        elif source and not source.draws.fault and first.batch == second.batch and _is_unlikely(first.batch, source):
            yield Finding(
                kind="fixed-seed",
                message="Two starts of your code draw the same batches, so the sampler's seed is fixed. Sampling "
                "protects only from someone who does not know it. Give the DataLoader no seeded generator.",
            )
        if self._repeats_noise:
            yield Finding(
                kind="repeated-noise",
                message="A client draws the same noise in several steps, as when it sets a seed in each round. The "
                "difference of those steps has no noise, so no ε holds. Remove the seed.",
            )

    def _neighbours(self) -> Iterator[Finding]:
        sized_by = next(filter(None, (step.sized_by for step in self.client.steps)), None)
        if not sized_by or self.claim.neighbours != "add-remove" or self.claim.epsilon is None:
            return
        _, batch_size, divides = sized_by
        derived = ["the rate of sampling and the steps of an epoch"] * bool(batch_size) + [
            "the sum's divisor"
        ] * divides
        example = f" The steps change whenever it passes a multiple of {batch_size:,}." if batch_size else ""
        yield Finding(
            kind="neighbours",
            message=f"make_private takes {', and '.join(derived)} from the number of records, so one record more can "
            f"change the mechanism itself.{example} The claim holds only if that number is public, as this audit "
            "assumes. Otherwise give it a DPDataLoader with a fixed sample_rate, and set "
            "optimizer.expected_batch_size.",
        )


def _is_unlikely(indices: tuple[int, ...], source: Source) -> bool:
    """To be drawn twice by chance."""
    return source.draws.rate ** len(indices) < _UNLIKELY


def _shift(step: ScannedStep) -> float:
    return float(step.probed.shifts[0]) if step.probed else 0.0


def _counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
