"""Large models: what is left out or kept, and that memory does not grow with the work. Limits are scaled down."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from small import CPU, SMALL, small_subject

import fedsemi
from fedsemi.audit.methods.aimed.pairs import _lengths
from fedsemi.core.rng import Rng
from fedsemi.core.threads import one_thread_per_task
from fedsemi.simulator.checkpoints import kept_rounds
from fedsemi.simulator.system import System

SIZE = 650
DEFAULT_AUDIT = {"audit": {"pairs": 50}}


@pytest.fixture
def large(monkeypatch):
    """Softmax on digits leaves room for 8 reference vectors and 4 stored updates."""
    for module in ("simulator.costs", "simulator.auditor", "runner.sizing"):
        monkeypatch.setattr(f"fedsemi.{module}.REFERENCE_VALUES", 8 * SIZE)
    monkeypatch.setattr("fedsemi.simulator.costs._STORED_VALUES", 4 * SIZE)


def test_semi_is_left_out_by_default_and_the_result_says_so(audit, large):
    result = audit(DEFAULT_AUDIT)
    assert [row.attack for row in result.rows] == ["aimed"] and '"semi" is left out' in " ".join(result.notes)
    assert result.scenario.audit.attacks == ["aimed"]


def test_a_small_model_keeps_its_defaults():
    plan = fedsemi.check(SMALL, overrides=DEFAULT_AUDIT)
    assert (plan.work["attacks"], plan.work["trials"], plan.notes) == (["semi", "aimed"], 10_000, [])


def test_semi_on_few_vectors_is_sound_and_still_finds_the_canary(audit, large):
    result = audit({"audit.trials": 4000})
    assert "only 8 reference vectors" in " ".join(result.notes)
    # The claim allows an AUC of Φ(1/√2) = 0.760.
    assert result.verdict == "not-refuted" and 0.73 < result.rows[0].auc < 0.775


def most_vectors_alive(audit, monkeypatch, settings):
    """Of the model's size, in training and in the first and last rounds of some replays."""
    finish, counts = System.finish_round, []

    def counting(self, state, sums, rng):
        if state.round + 1 == self.mechanism.training.rounds and len(counts) < 4:
            tensors = [one for one in gc.get_objects() if type(one) is torch.Tensor and one.shape[-1:] == (SIZE,)]
            counts.append(len({one.untyped_storage().data_ptr() for one in tensors}))
        return finish(self, state, sums, rng)

    gc.collect()
    with monkeypatch.context() as patch:
        patch.setattr(System, "finish_round", counting)
        audit({"audit.attacks": ["aimed"], "audit.pairs": 10, "audit.rounds": [1]} | settings)
    return max(counts)


def test_replays_of_the_whole_run_hold_no_more_vectors_for_more_rounds(audit, monkeypatch):
    few, many = (
        most_vectors_alive(audit, monkeypatch, {"privacy.mechanism": "ftrl", "training.rounds": rounds})
        for rounds in (4, 32)
    )
    # The tree has three more levels, in the saved state and in the replay.
    assert many <= few + 6


def test_each_message_is_added_before_the_next_client_trains(monkeypatch):
    subject, events = small_subject({"training.sampling": "fixed", "training.rounds": 1}), []
    federation = replace(subject.federation(CPU), advance=lambda share: events.append(share))
    message = type(federation).message
    monkeypatch.setattr(type(federation), "message", lambda *given: events.append("trains") or message(*given))
    federation.train(subject.initial_state(federation), lambda state: None)
    assert events == ["trains", 0.1] * 10


def test_clients_on_threads_train_the_same_model():
    subject = small_subject()
    federation, states = subject.federation(CPU), []
    with one_thread_per_task():
        for threads in (1, 3):
            replace(federation, threads=threads).train(subject.initial_state(federation), states.append)
    assert torch.equal(states[3].parameters, states[7].parameters)


def test_rounds_without_a_snapshot_are_trained_again_to_the_same_result(audit, monkeypatch):
    settings = {"audit.attacks": ["aimed"], "audit.pairs": 50, "audit.rounds": [3]}
    settings |= {"training.rounds": 7, "server.optimizer": "fedavgm", "privacy.mechanism": "adaptive"}
    whole = audit(settings)
    monkeypatch.setattr("fedsemi.simulator.checkpoints._MOST_BYTES", 3 * 2 * 4 * SIZE)
    thinned = audit(settings)
    assert sorted(int(path.stem[-4:]) for path in (thinned.folder / "snapshots").iterdir()) == [0, 4, 7]
    assert (thinned.rows, thinned.training) == (whole.rows, whole.training)
    assert "2 of the 7 rounds have a snapshot" in " ".join(thinned.notes)
    (thinned.folder / "snapshots/round-0004.safetensors").unlink()
    assert audit(settings, thinned.folder).rows == whole.rows
    # An attack is handed the states, and training one again would give it a path to the clients' rows.
    assert small_subject(settings | {"audit.attacks": ["semi"]}).kept_rounds == list(range(8))


@given(st.integers(1, 10_000), st.integers(4, 2**33))
def test_kept_rounds_fit_the_disk_and_hold_both_ends(rounds, state_bytes):
    kept = kept_rounds(rounds, state_bytes)
    assert (kept[0], kept[-1]) == (0, rounds) and (np.diff(kept) > 0).all()
    assert len(kept) == 2 or len(kept) * state_bytes <= 4 * 2**30
    assert len(kept) == rounds + 1 or (rounds + 1) * state_bytes > 4 * 2**30


def test_lengths_do_not_drift_over_millions_of_values():
    vector = Rng(CPU, 0).normal(1, 20_000_000)
    assert float(_lengths(vector)) == pytest.approx(float(vector.double().norm()), rel=1e-5)


def test_checks_estimate_grows_with_the_work():
    usual, longer = (fedsemi.check(SMALL, overrides={"audit.trials": trials}).facts for trials in (100, 10**8))
    assert longer["time_seconds"] > 10 * usual["time_seconds"] > 0 and usual["disk_bytes"] == 5 * 4 * SIZE
