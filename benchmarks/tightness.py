"""How close audits come to their claims. Name parts to run only those. Runs are kept in runs/, and resume."""

from common import print_table, run_parts

import fedsemi

REFERENCE = "fashion-dp-fedavg"
SEMI = {"audit.attacks": ["semi"]}
HEADINGS = ["Claim", "Audited", "of claim", "Gaussian reading", "of claim"]


def figures(result) -> list[float]:
    claim, row = result.claim.epsilon, result.rows[0]
    assert result.verdict == "not-refuted"
    return [claim, row.epsilon_lower, row.epsilon_lower / claim, row.epsilon_gaussian, row.epsilon_gaussian / claim]


def compare(name: str, cases: dict[str, dict]) -> None:
    rows = [[label, *figures(fedsemi.run(name, overrides=SEMI | overrides))] for label, overrides in cases.items()]
    print_table(["", *HEADINGS], rows)


def mechanisms() -> None:
    """At default settings. The MLP has 6,370 parameters."""
    mlp = {"model.kind": "mlp", "model.hidden": [8]}
    cases = {"softmax, `central`": {}, "softmax, `central`, `fedadam`": {"server.optimizer": "fedadam"}}
    samplings = dict.fromkeys(["central", "adaptive", "local", "dp-sgd"], "poisson") | {
        "distributed": "fixed",
        "ftrl": "cyclic",
    }
    cases |= {
        f"MLP, `{name}`": mlp | {"privacy.mechanism": name, "training.sampling": sampling}
        for name, sampling in samplings.items()
    }

    def rows():
        for label, overrides in cases.items():
            result = fedsemi.run(REFERENCE, overrides=overrides)
            assert result.verdict == "not-refuted"
            claim, run = result.claim.epsilon, result.training
            one_round = [claim, result.epsilon_lower, result.epsilon_lower / claim, result.rows[0].epsilon_lower]
            yield [label, *one_round, run.epsilon, run.epsilon_lower, run.epsilon_lower / run.epsilon]

    print_table(["", "Round: claim", "Certified", "Share", "`semi`", "Run: claim", "Certified", "Share"], rows())


def canaries() -> None:
    kinds = ["natural", "mislabelled", "outlier", "crafted"]
    cases = {f"softmax, `{kind}`": {"canary.kind": kind} for kind in kinds}
    cases |= {
        f"MLP, `{kind}`": {"canary.kind": kind, "model.kind": "mlp", "audit.trials": 20_000} for kind in kinds[2:]
    }
    step = {"privacy.mechanism": "dp-sgd", "data.clients": 750, "training.batch_size": 64, "audit.trials": 50_000}
    step |= {"training.clients_per_round": 1, "training.sampling": "fixed", "audit.reference_size": 1000}
    cases |= {f"one DP-SGD step, `{kind}`": step | {"canary.kind": kind} for kind in kinds[2:]}
    compare(REFERENCE, cases)


def best_round() -> None:
    rows = []
    for kind in ("natural", "mislabelled"):
        chosen, every = (
            fedsemi.run("leakage/best-round", overrides={"canary.kind": kind, "audit.rounds": rounds}).rows
            for rounds in ("auto", "all")
        )
        best, worst = (pick(every, key=lambda row: row.epsilon_gaussian) for pick in (max, min))
        readings = [f"{row.epsilon_gaussian:.2f} (round {row.round})" for row in (chosen[0], best, worst)]
        rows.append([f"`{kind}`", *readings, chosen[0].epsilon_gaussian / best.epsilon_gaussian])
    print_table(["Canary", "Chosen", "Best", "Least", "Chosen / best"], rows)


def returning_client() -> None:
    results = (fedsemi.run("leakage/returning-client", overrides={"seed": seed}) for seed in range(3))
    rows = [[result.claim.epsilon, *(row.epsilon_lower for row in result.rows)] for result in results]
    print_table(["Claim", "`semi`", "`aimed`"], rows)


def one_run() -> None:
    rows = []
    for seed in range(5):
        result = fedsemi.run("leakage/one-run", overrides={"seed": seed})
        rows.append([seed, *figures(result), result.training.accuracy, result.training.accuracy_with_canaries])
    print_table(["Seed", *HEADINGS, "Accuracy", "with canaries"], rows)


if __name__ == "__main__":
    run_parts(mechanisms, canaries, best_round, returning_client, one_run)
