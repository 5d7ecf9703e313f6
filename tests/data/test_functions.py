import numpy as np
import pytest

from fedsemi.core.errors import AuditError, InputError

PRELUDE = """
import numpy as np, pandas as pd, torch
from torch.utils.data import DataLoader, Subset, TensorDataset
X, Y = torch.arange(120.).reshape(60, 2), torch.arange(60) % 3
WHOLE = TensorDataset(X, Y)
class Records:
    def __init__(self, rows): self.rows = rows
    def __len__(self): return len(self.rows)
    def __getitem__(self, i): return {"image": X[self.rows[i]].tolist(), "label": int(Y[self.rows[i]])}
def load():
    return """


@pytest.fixture
def returning(tmp_path, load):
    def returning(expression, **keys):
        (tmp_path / "mine.py").write_text(PRELUDE + expression)
        return load("mine:load", **{"clients": 4, "scale": "none"} | keys)

    return returning


@pytest.mark.parametrize(
    ("expression", "clients"),
    [
        ("X, Y", 4),
        ("X.tolist(), Y.tolist()", 4),
        ("pd.DataFrame(X.numpy()), pd.Series(Y.numpy())", 4),
        ("X.numpy(), Y.numpy(), np.arange(60) // 20", 3),
        ("{'x': X, 'y': Y}", 4),
        ("pd.DataFrame({'a': X[:, 0], 'b': X[:, 1], 'label': Y})", 4),
        ("WHOLE", 4),
        ("DataLoader(WHOLE, 7)", 4),
        ("list(WHOLE)", 4),
        ("{'train': Records(range(50)), 'test': Records(range(50, 60))}", 4),
        ("[Subset(WHOLE, range(0, 2)), Subset(WHOLE, range(2, 60))]", 2),
        ("[(X[:30], Y[:30]), (X[30:], Y[30:])]", 2),
        ("{'a': Records(range(9)), 'b': Records([]), 'c': Records(range(9, 60))}", 2),
    ],
)
def test_what_a_function_may_return(returning, expression, clients):
    split = returning(expression)
    assert np.array_equal(split.features, np.arange(120).reshape(60, 2))
    assert np.array_equal(split.labels, np.arange(60) % 3)
    assert len(split.clients) == clients and split.natural == (clients != 4)


def test_random_data_repeats(returning):
    expression = "torch.randn(60, 2), np.random.randint(3, size=60)"
    assert returning(expression).fingerprint == returning(expression).fingerprint


@pytest.mark.parametrize(
    ("expression", "words"),
    [
        ("None", "gave a NoneType"),
        ("X", "gave a Tensor"),
        ("pd.DataFrame({'age': [1, '?'], 'label': [0, 1]})", "column age .* one type"),
        ("[(X, Y), (X[:, :1], Y)]", "one shape"),
        ("[{'a': 1, 'b': 2, 'label': 0}][0].keys()", "gave a dict_keys"),
        ("{'train': [{'a': 1, 'b': 2, 'label': 0}] * 3}", "data.drop_columns"),
    ],
)
def test_anything_else_is_explained(returning, expression, words):
    with pytest.raises(InputError, match=f"mine:load.*{words}"):
        returning(expression)


def test_a_failure_keeps_the_users_traceback(returning):
    with pytest.raises(AuditError, match=r"(?s)mine.py.*ZeroDivisionError"):
        returning("1 / 0")
