import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from fedsemi.data.dataset import Dataset
from fedsemi.data.settings import Data
from fedsemi.data.split import split_dataset


def owned(sizes, seed=0, **keys):
    """A split in which client i holds class i % 3 alone."""
    owners = np.repeat(np.arange(len(sizes)), sizes)
    dataset = Dataset(np.zeros((len(owners), 1), np.float32), owners % 3, tuple("abc"), owners=owners)
    return owners, split_dataset(dataset, Data(**{"partition": "natural"} | keys), seed)


@given(
    st.lists(st.integers(1, 40), max_size=20),
    st.sampled_from(["natural", "iid", "dirichlet"]),
    st.floats(0.05, 0.9),
)
def test_the_shares_are_disjoint_and_complete_and_no_client_is_empty(sizes, partition, reference):
    owners, split = owned([100, *sizes], partition=partition, clients=5, reference=reference)
    shares = [split.clients.rows, split.reference, split.candidates, split.test]
    assert sorted(np.concatenate(shares)) == list(range(len(owners))) and all(map(len, shares))
    assert split.clients.sizes.min() >= 1
    if partition == "natural":
        assert np.array_equal(owners[split.clients.rows], np.repeat(range(len(sizes) + 1), split.clients.sizes))
        assert len(split.clients) == len(sizes) + 1


def test_small_clients_give_their_share_on_average():
    _, split = owned([3] * 2000)
    assert len(split.test) / 6000 == pytest.approx(0.15, abs=0.015)
    assert (len(split.reference) + len(split.candidates)) / 6000 == pytest.approx(0.17, abs=0.015)


def test_mock_clients_have_the_sizes_and_classes_of_real_ones():
    owners, split = owned([1, 1, 1, 100, 100, 400])
    mocks = split.mock_clients(split.reference, 200, np.random.default_rng(0))
    assert set(mocks.rows) <= set(split.reference) and set(mocks.sizes) == set(split.clients.sizes)
    assert all(len(set(owners[mocks[index]])) == 1 for index in range(200))
    assert {split.labels[mocks[index][0]] for index in np.flatnonzero(mocks.sizes == 1)} == {0, 1, 2}
