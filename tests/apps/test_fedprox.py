"""fedsemi's clients under a user's FedProx."""

import numpy as np
import pytest
from safetensors.numpy import load_file

CODE = """
from flwr.server.strategy import FedProx as Legacy
from flwr.serverapp.strategy import FedProx

def message():
    return FedProx(fraction_evaluate=0.0, proximal_mu={mu})

def legacy():
    return Legacy(fraction_evaluate=0.0, proximal_mu={mu})
"""


@pytest.mark.parametrize("api", ["message", pytest.param("legacy", marks=pytest.mark.slow)])
def test_the_term_that_the_strategy_sends_shortens_the_step(run, tmp_path, api):
    def step(mu):
        folder = tmp_path / str(mu)
        folder.mkdir()
        (folder / "prox.py").write_text(CODE.format(mu=mu))
        scenario = {
            "base": str(folder),
            "flower": {"strategy": f"prox:{api}"},
            "data": {"source": "synthetic", "clients": 3, "rows": 300},
            "training": {"rounds": 1, "local_steps": 20, "learning_rate": 0.1},
            "privacy": {"mechanism": "none"},
        }
        snapshots = run(scenario, {"audit.attacks": ["aimed"], "audit.pairs": 10}).folder / "snapshots"
        before, after = (np.concatenate(list(load_file(path).values()), None) for path in sorted(snapshots.iterdir()))
        return np.linalg.norm(after - before)

    assert step(5.0) < 0.5 * step(0.0)
