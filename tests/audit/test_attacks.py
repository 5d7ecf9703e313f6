from types import SimpleNamespace

import numpy as np
import pytest
import torch
from small import SCORED_ATTACKS, TINY

from fedsemi.audit.scoring import ChosenAttack, Scoring
from fedsemi.core.attack import Attack, Observer
from fedsemi.core.auditor import Contribution
from fedsemi.core.insertion import Insertion, released_rounds
from fedsemi.core.releases import Releases
from fedsemi.scenario.catalog import ATTACKS, attack_kind

FULL = {"audit.game": "full", "training.clients_per_round": 3, "training.batch_size": 40, "audit.trials": 1000}


def aucs(result):
    return {row.attack: row.auc for row in result.rows}


def test_every_attack_finds_a_plain_canary_and_semi_leads_its_view(audit):
    settings = {"privacy.noise_multiplier": 0.5, "audit.rounds": "uniform", "audit.attacks": SCORED_ATTACKS}
    result = audit(FULL | settings | {"canary.kind": "mislabelled", "privacy.neighbours": "replace"})
    auc = aucs(result)
    assert all(row.round is None for row in result.rows)
    assert min(value for name, value in auc.items() if name != "semi-paper") > 0.6
    assert auc["semi"] > max(auc.values()) - 0.01
    assert auc["semi"] > auc["semi-unif"] > max(auc["final"], auc["back-front-diff"])
    assert auc["loss-diff"] > auc["delta-diff"]
    assert next(row for row in result.rows if row.attack == "semi-max").tau_hit_rate > 0.6


def test_attacks_score_the_same_trials_whoever_else_does(audit):
    settings = FULL | {"audit.trials": 100, "canary.kind": "natural"}
    alone, together = (audit(settings | {"audit.attacks": names}) for names in (["semi"], ["semi", "lira", "cosine"]))
    np.testing.assert_array_equal(alone.scores(0), together.scores(0))


def test_an_attack_is_handed_only_what_it_declares(audit, monkeypatch):
    handed = {}

    def spy(name, base):
        class Spy(Attack):
            def prepare(self, observer, rounds):
                def scorer(seen):
                    handed[name] = (list(rounds), list(seen.rounds), seen.values[-1].shape[1])
                    return seen.values[-1][:, :1].expand(-1, len(rounds))

                return scorer

        return Spy

    monkeypatch.setattr("fedsemi.runner.parts.attack_kind", spy)
    names = ["semi", "semi-max", "final", "loss-diff", "back-front-diff"]
    audit(FULL | {"audit.attacks": names, "audit.rounds": [3], "audit.trials": 8, "audit.release_every": 2})
    weights, canary_rows, every = 650, 40, [1, 2, 3, 4]
    assert handed == {
        "semi": ([3], [0, 2, 4], weights),
        "semi-max": (every, [0, 2, 4], weights),
        "final": (every, [0, 4], weights),
        "loss-diff": ([3], [0, 2, 4], canary_rows),
        "back-front-diff": (every, [0, 4], canary_rows),
    }


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("loss-diff", -1),
        ("loss-ratio", 1.0005 / 2.0005),
        ("delta-diff", 3),
        ("delta-ratio", 2.0005 / 0.2505),
        ("back-front-diff", 3.75),
        ("back-front-ratio", 4.0005 / 0.2505),
    ],
)
def test_loss_attacks_follow_their_definitions(name, expected):
    seen = Releases([0, 1, 2, 3], [torch.tensor([[loss]]) for loss in (4.0, 1.0, 2.0, 0.25)])
    # Each "model" here is its own loss.
    observer = Observer(SimpleNamespace(losses=lambda data: torch.clone), Contribution(data="rows"), seen.rounds)
    chosen = ChosenAttack(name, attack_kind(name, None)(None), ATTACKS[name].view)
    scoring = Scoring(observer, Insertion((1, 2, 3), "uniform"), [chosen])
    assert float(scoring(seen, torch.tensor([1]))[name]) == pytest.approx(expected)


def test_replay_and_full_agree(audit):
    settings = TINY | FULL | {"audit.trials": 6000, "training.rounds": 3}
    full, replay = (audit(settings | {"audit.game": game}) for game in ("full", "replay"))
    assert full.rows[0].auc == pytest.approx(replay.rows[0].auc, abs=0.015)
    assert np.std(full.scores()) == pytest.approx(np.std(replay.scores()), rel=0.03)


def test_modelling_the_noise_beats_the_papers_score(audit):
    step = {
        "training.rounds": 1,
        "training.clients_per_round": 1,
        "training.sampling": "fixed",
        "training.batch_size": 64,
    }
    private = {"privacy.mechanism": "dp-sgd", "privacy.clip_norm": 1.0, "model.pretrain_epochs": 3}
    auc = aucs(audit(step | private | {"audit.attacks": ["semi", "semi-paper", "cosine"], "audit.reference_size": 250}))
    assert auc["semi"] > auc["cosine"] and auc["semi"] > auc["semi-paper"] + 0.05


def test_canaries_grow_stronger_and_the_prediction_tracks_them(audit):
    kinds = ["natural", "outlier", "crafted", "update"]
    settings = {"data.alpha": 0.3, "audit.trials": 10_000, "audit.reference_size": 300, "privacy.clip_norm": 1.0}
    results = [audit(settings | {"canary.kind": kind}) for kind in kinds]
    natural, outlier, crafted, update = (result.rows[0] for result in results)
    assert natural.auc < outlier.auc < crafted.auc and crafted.auc == pytest.approx(update.auc, abs=0.012)
    for row in (natural, outlier, crafted, update):
        assert row.epsilon_gaussian == pytest.approx(row.epsilon_predicted, rel=0.25)
    picture = results[2].canary_images(4)
    assert picture.shape == (1, 1, 8, 8) and picture.min() >= 0 and picture.max() <= 1
    assert results[3].canary_images(4) is None


def test_auto_spends_its_trials_on_the_round_predicted_to_leak_most(audit):
    settings = {"canary.kind": "natural", "data.alpha": 0.3, "training.rounds": 6, "audit.trials": 200}
    chosen, every = (audit(settings | {"audit.rounds": rounds}) for rounds in ("auto", "all"))
    assert [row.round for row in every.rows] == [1, 2, 3, 4, 5, 6]
    best = max(every.rows, key=lambda row: row.epsilon_predicted)
    assert chosen.rows == [best] and chosen.predicted_by_round[best.round] == best.epsilon_predicted
    assert every.epsilon_gaussian < max(row.epsilon_gaussian for row in every.rows)
    assert every.epsilon_lower < max(row.epsilon_lower for row in every.rows)


@pytest.mark.parametrize(
    ("every", "first", "last", "expected"),
    [(1, 3, 3, [2, 3]), (4, 6, 6, [4, 8]), (4, 4, 5, [0, 4, 8]), (4, 9, 30, [8, 10])],
)
def test_a_replay_runs_from_release_to_release(every, first, last, expected):
    assert released_rounds(every, 10, first, last) == expected


def test_sparse_releases_hide_part_of_the_canary(audit):
    sparse = TINY | {"audit.release_every": 4, "audit.rounds": [2], "audit.trials": 8000, "training.rounds": 12}
    # Four rounds of noise halve μ, and Φ(0.5/√2) = 0.638.
    assert audit(sparse).rows[0].auc == pytest.approx(0.638, abs=0.015)
    # Momentum spreads the canary over later releases, where only a fitted score follows it.
    with_momentum = sparse | {"server.optimizer": "fedavgm", "audit.rounds": [4], "audit.trials": 20_000}
    short, followed = (audit(with_momentum | {"audit.horizon": horizon}).rows[0].auc for horizon in (1, "auto"))
    assert followed > short + 0.03
