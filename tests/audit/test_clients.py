"""Audits of the data's own clients: who is chosen, how well that is predicted, and where names may stand."""

import csv
import shutil

import numpy as np
import pytest
import torch
from scipy import stats
from small import CPU, SMALL, TINY

import fedsemi
from fedsemi import InputError
from fedsemi.audit.predicted_leakage import label_skew, predicted_epsilons
from fedsemi.core.rng import Rng
from fedsemi.core.sampling import Sampler
from fedsemi.core.shards import Shards
from fedsemi.report.write import rebuild_report
from fedsemi.simulator.auditing_client import OwnSeat
from fedsemi.stats.curves import Gaussian

NAMES = [f"Clinic-{letter}" for letter in "ABCDEFG"] + ["=Clinic-H"]
SHIFTED = 5


@pytest.fixture(scope="module")
def table(tmp_path_factory):
    """Overrides for a table in which one client's labels are shifted by a class."""
    rng, path = np.random.default_rng(0), tmp_path_factory.mktemp("table") / "sites.csv"
    sites, labels = np.arange(1200) // 150, rng.integers(3, size=1200)
    features = rng.normal(size=(1200, 6)) + 2 * np.eye(3, 6)[labels]
    with path.open("w", newline="") as file:
        rows = zip(features.round(3).tolist(), sites, (labels + (sites == SHIFTED)) % 3, strict=True)
        csv.writer(file).writerows([[*"uvwxyz", "site", "label"], *([*x, NAMES[at], y] for x, at, y in rows)])
    data = {"source": str(path), "label_column": "label", "client_column": "site"}
    return {"data": data, "training.learning_rate": 0.1, "training.clients_per_round": 4, "audit.trials": 500}


def read(path):
    with path.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


@pytest.mark.parametrize("mechanism", ["central", "none", "blt"])
def test_the_client_with_shifted_labels_ranks_first(audit, table, mechanism):
    result = audit(table | {"canary.client": "all", "privacy.mechanism": mechanism})
    assert result.clients[0].position == SHIFTED and result.rows[0].auc > 0.65
    assert result.rows[0].epsilon_predicted == result.clients[0].epsilon_predicted


def test_choosing_a_client_spends_no_trial(audit, table):
    chosen, named, numbered = (audit(table | {"canary.client": one}) for one in ("all", NAMES[SHIFTED], SHIFTED))
    for other in (named, numbered):
        assert np.array_equal(chosen.scores(), other.scores()) and other.epsilon_lower == chosen.epsilon_lower


@pytest.mark.parametrize("more", [{}, {"privacy.neighbours": "replace", "training.sampling": "fixed"}])
def test_predictions_rank_clients_as_audits_do(audit, more):
    settings = {"data.clients": 50, "data.alpha": 0.5, "training.rounds": 2, "training.learning_rate": 0.1} | more
    predicted = audit(settings | {"canary.client": "all"}).client_table().epsilon_predicted[:, 0]
    clients = predicted.argsort()[::8].tolist()
    audited = [audit(settings | {"canary.client": client}).rows[0].auc for client in clients]
    assert stats.spearmanr(predicted[clients], audited).statistic >= 0.9
    expected = [Gaussian(2**0.5 * stats.norm.ppf(auc)).epsilon(1e-5) for auc in audited]
    assert predicted[clients] == pytest.approx(expected, rel=0.2, abs=0.25)


def test_a_sampled_client_is_audited_in_its_own_turns(audit):
    settings = {"training.sampling": "cyclic", "training.rounds": 2, "canary.participation": "sampled"}
    assert audit(TINY | settings | {"canary.client": 15}).rows[0].auc > 0.6
    assert audit(TINY | settings | {"canary.client": "all"}).clients[0].position < 20


@pytest.mark.parametrize("scheme", ["poisson", "fixed", "cyclic"])
def test_the_client_is_not_in_the_honest_cohort_too(scheme):
    sampler, rng = Sampler(scheme, 6, 3), Rng(CPU, 0)
    drawn = sampler.draw(1, 200, rng)
    own = OwnSeat(None, False, sampler, torch.tensor([2]), None, 1, {})
    cohort, seat = own.certain_seat(drawn, torch.ones(200, dtype=torch.bool), rng)
    assert (drawn.clients[drawn.replied] == 2).any() and not (cohort.clients[cohort.replied] == 2).any()
    assert seat.replied.all() and (scheme == "poisson" or (cohort.replied.sum(1) == 2).all())


def test_skew_is_the_total_variation_of_the_labels():
    shards = Shards.single(torch.zeros(8, 1), torch.tensor([0, 0, 0, 1, 0, 1, 2, 2])).dealt(range(8), [0, 2, 8])
    assert label_skew(shards, 3).tolist() == pytest.approx([0.5, 1 / 6])


def test_a_large_table_of_predictions_is_interpolated_closely():
    distances = np.random.default_rng(0).lognormal(size=(300, 10))
    exact = [Gaussian(distance**0.5).epsilon(1e-5) for distance in distances[:, 0]]
    assert predicted_epsilons(distances, 1e-5)[:, 0] == pytest.approx(exact, rel=0.02)


def test_names_stand_in_the_clients_table_alone_unless_data_may_be_shown(table, tmp_path):
    settings = table | {"canary.client": "all", "audit.rounds": "auto"}
    result = fedsemi.run(SMALL, tmp_path / "run", overrides=settings)
    lines = read(result.folder / "clients.csv")
    assert len(lines) == 8 * 4 and lines[0]["client"] == NAMES[SHIFTED] and "'=Clinic-H" in {x["client"] for x in lines}
    (audited,) = (line for line in lines if line["epsilon_lower"])
    assert audited is max(lines, key=lambda line: float(line["epsilon_predicted"]))
    assert (int(audited["round"]), float(audited["auc"])) == (result.rows[0].round, result.rows[0].auc)

    passed_on = ["report.html", "result.json", "plots/clients.svg"]
    assert not any("Clinic" in (result.folder / name).read_text() for name in passed_on)
    fedsemi.run(SMALL, result.folder, overrides=settings | {"report.show_data": True})
    assert all(NAMES[SHIFTED] in (result.folder / name).read_text() for name in passed_on)


def test_a_name_in_the_scenario_is_not_passed_on(audit, table, tmp_path):
    runs = [audit(table | {"canary.client": name}).folder for name in NAMES[1:3]]
    for folders in (runs, runs[:1]):
        page = rebuild_report(folders, tmp_path / "out")
        assert not any(b"Clinic" in path.read_bytes() for path in page.parent.rglob("*.*"))
        shutil.rmtree(page.parent)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"canary.client": 8}, "from 0 to 7"),
        ({"canary.client": -1}, "counted from 0"),
        ({"canary.client": True}, "counted from 0"),
        ({"canary.client": "Clinic B"}, "Clinic-B"),
        ({"canary.client": "Clinic-B", "data.partition": "iid", "data.clients": 8}, "no names"),
        ({"canary.kind": "outlier"}, "its own rows"),
        ({"privacy.mechanism": "dp-sgd"}, "one record"),
        ({"audit.game": "one-run"}, "independent trials"),
        ({"audit.attacks": ["aimed"]}, "a canary of its own"),
        ({"sweep": {"canary.client": NAMES[:2]}}, "Use positions"),
    ],
)
def test_what_cannot_be_audited_is_refused(table, settings, message):
    with pytest.raises(InputError, match=message):
        fedsemi.check(SMALL, overrides=table | {"canary.client": 0} | settings)
