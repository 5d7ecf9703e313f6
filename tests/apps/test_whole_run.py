"""Claims on the whole run, and how the auditing client takes part in it."""

import pytest
from outcomes import kinds
from traps import TRAPS, TWO_TURNS

from fedsemi.apps.attendance import Attendance
from fedsemi.core.subject import Participation
from fedsemi.stats.curves import Gaussian

slow = pytest.mark.slow
AIMED = {"audit.attacks": ["aimed"], "audit.pairs": 150}
SAFE_CLIPPING = """from flwr.supercore import differential_privacy

norm = differential_privacy.get_norm
differential_privacy.get_norm = lambda arrays: norm(arrays) + 1e-30

"""


@pytest.mark.parametrize("name", ["Budget", pytest.param("Everyone", marks=slow)])
def test_a_budget_for_each_client_is_seen_to_be_spent(run_strategy, name):
    result = run_strategy(name, TRAPS["Budget"] | AIMED | {"data.clients": 3})
    assert result.verdict == ("not-refuted" if name == "Budget" else "refuted")
    assert kinds(result) == (set() if name == "Budget" else {"accounting"})
    assert result.epsilon_lower > 0.5 * result.claim.epsilon


@pytest.mark.parametrize(
    ("name", "rounds"),
    [("OneHiddenTurn", 1), pytest.param("SampledBudget", 2, marks=slow), pytest.param("Poisson", 10, marks=slow)],
)
def test_turns_are_composed_only_where_they_are_independent(run_strategy, name, rounds):
    result = run_strategy(name, AIMED | {"training.rounds": 10, "privacy.epsilon": 6.0, "audit.pairs": 48})
    assert (result.verdict, result.rows[0].composed_steps) == ("not-refuted", rounds)


@slow
@pytest.mark.parametrize(("claim", "verdict"), [(4.4, "inconclusive"), (12.0, "not-refuted")])
def test_turns_that_are_not_composed_must_fit_the_claim_by_the_probes(run_strategy, claim, verdict):
    result = run_strategy("DrawnOnce", AIMED | {"training.rounds": 4, "privacy.epsilon": claim})
    assert (result.verdict, result.rows[0].composed_steps) == (verdict, 1)
    assert any("not drawn afresh" in note for note in result.notes)


@slow
@pytest.mark.parametrize(
    ("turns", "cohort", "rounds", "verdict", "composed"),
    [(2, 1.0, 5, "not-refuted", 2), (4, 1.0, 5, "refuted", 4), (2, 0.5, 3, "not-refuted", 2)],
)
def test_a_budget_that_the_client_keeps(run, app, turns, cohort, rounds, verdict, composed):
    keeps = f"""def train(message, context):
    used = context.state.setdefault("used", MetricRecord({{"turns": 0}}))
    used["turns"] += 1
    if used["turns"] > {turns}:
        return reply(message, [array + 0 for array in message.content["arrays"].to_numpy_ndarrays()])"""
    edits = [
        ("numpy_only.py", "def train(message, context):", keeps),
        ("numpy_only.py", "fraction_train=0.5", f"fraction_train={cohort}"),
        # Flower's own clipping fails on a null update.
        ("numpy_only.py", "@server.main()", SAFE_CLIPPING + "@server.main()"),
    ]
    result = run(
        app("numpy_only", *edits, rounds=rounds),
        AIMED | {"privacy.epsilon": TWO_TURNS, "data.clients": int(5 / cohort)},
    )
    assert (result.verdict, result.rows[0].composed_steps) == (verdict, composed)


@slow
def test_skipped_turns_do_not_pass_for_a_budget(run, app):
    skips = """def train(message, context):
    if task.np.random.rand() < 0.15:
        return reply(message, [array + 0 for array in message.content["arrays"].to_numpy_ndarrays()])"""
    edits = [
        ("numpy_only.py", "def train(message, context):", skips),
        ("numpy_only.py", "@server.main()", SAFE_CLIPPING + "@server.main()"),
    ]
    result = run(app("numpy_only", *edits, rounds=10), AIMED | {"privacy.epsilon": 4.5})
    assert result.verdict == "inconclusive"
    assert "may add up to more" in result.doubt


@slow
def test_a_claim_on_the_run_keeps_the_benefit_of_sampling(run_strategy):
    """With no noise at all, a client that one round in five samples is (0, 0.2)-private."""
    claim = {"privacy.epsilon": 0.1, "privacy.delta": 0.2, "training.rounds": 1, "data.clients": 30}
    whole, one = (run_strategy("NoiselessPoisson", claim | {"privacy.covers": covers}) for covers in ("run", "round"))
    assert (whole.verdict, whole.claim.covers, one.verdict) == ("inconclusive", "run", "refuted")


@slow
@pytest.mark.parametrize("form", ["numpy_only", "own_loop"])
def test_a_run_that_spends_a_quarter_more_than_it_claims_is_refuted(run, app, form):
    everyone = ("numpy_only.py", "fraction_train=0.5", "fraction_train=1.0")
    # The last model of a hand-written loop is sent to nobody.
    folder = app(form, everyone, noise=4.0, rounds=10 + (form == "own_loop"))
    spent = Gaussian(10**0.5 / 4).epsilon(1e-5)
    sound, faulty = (
        run(folder, {"privacy.epsilon": claim, "data.clients": 5}, size={"compute.workers": 0})
        for claim in (spent, spent / 1.25)
    )
    assert (sound.verdict, faulty.verdict, "accounting" in kinds(faulty)) == ("not-refuted", "refuted", True)


def test_a_rate_is_never_taken_from_nodes_or_rounds_that_are_drawn_more_often():
    def rate(runs):
        found = Attendance(runs, 10, afresh=True).participation(0).rate
        return found.hits / found.draws, found.draws

    assert Attendance([[{0}, {1}, {0}]] * 4, 10, afresh=True).participation(0) == Participation([1, 3])
    assert rate([[{(run + at) % 10, (run + at + 1) % 10} for at in range(20)] for run in range(16)]) == (0.2, 3200)
    assert rate([[set(range(1 + run % 2, 6 + run % 2))] * 20 for run in range(16)])[0] == 0
    assert rate([[{run % 10}, set(range(10))] for run in range(16)])[0] == 0.1
    assert rate([[set(range(10 * ((run + at) % 2))) for at in range(20)] for run in range(16)]) == (0.5, 320)
