"""How close audits come to their claims. Name parts to run only those. Runs are kept in runs/, and resume."""

import statistics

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
    optimisers = ["fedavg", "fedavgm", "fedadam", "fedyogi", "fedadagrad"]
    cases = {f"`central`, `{name}`": {"server.optimizer": name} for name in optimisers}
    cases |= {
        "`adaptive`": {"privacy.mechanism": "adaptive"},
        "`distributed`": {"privacy.mechanism": "distributed", "training.sampling": "fixed"},
        "`ftrl`, τ = 1": {"privacy.mechanism": "ftrl", "training.sampling": "cyclic", "audit.rounds": [1]},
        "`local`": {"privacy.mechanism": "local"},
        "`dp-sgd`, 2,000 trials": {"privacy.mechanism": "dp-sgd", "audit.trials": 2000},
    }
    compare(REFERENCE, cases)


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
    results = [fedsemi.run("leakage/returning-client", overrides=SEMI | {"seed": seed}) for seed in range(5)]
    bounds = [result.epsilon_lower for result in results]
    print(f"Claim {results[0].claim.epsilon:.2f}; audited {', '.join(f'{bound:.2f}' for bound in bounds)}")
    print(f"Median over claim: {statistics.median(bounds) / results[0].claim.epsilon:.2f}")


def one_run() -> None:
    rows = []
    for seed in range(5):
        result = fedsemi.run("leakage/one-run", overrides={"seed": seed})
        rows.append([seed, *figures(result), result.training.accuracy, result.training.accuracy_with_canaries])
    print_table(["Seed", *HEADINGS, "Accuracy", "with canaries"], rows)


if __name__ == "__main__":
    run_parts(mechanisms, canaries, best_round, returning_client, one_run)
