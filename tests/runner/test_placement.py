"""How Ray's CPUs and GPUs are dealt to actors."""

import pytest

from fedsemi import InputError
from fedsemi.runner.ray_pool import placement
from fedsemi.scenario.schema import Compute


@pytest.mark.parametrize(
    ("settings", "resources", "expected"),
    [
        ({}, {"CPU": 8}, (8, 0)),
        ({}, {"CPU": 8, "GPU": 2}, (2, 1)),
        ({"device": "cpu"}, {"CPU": 8, "GPU": 2}, (8, 0)),
        ({"workers": 5}, {"CPU": 8, "GPU": 2}, (5, 0.3333)),
        ({"gpus_per_worker": 0.3}, {"CPU": 8, "GPU": 2}, (6, 0.3)),
        ({"gpus_per_worker": 0.1}, {"CPU": 8, "GPU": 2}, (8, 0.1)),
    ],
)
def test_placement(settings, resources, expected):
    assert placement(Compute(**settings), resources) == expected


@pytest.mark.parametrize("settings", [{"gpus_per_worker": 0.5, "workers": 3}, {"device": "cuda", "workers": 1}])
def test_a_placement_that_cannot_be_met_is_refused(settings):
    with pytest.raises(InputError, match="GPU"):
        placement(Compute(**settings), {"CPU": 8, "GPU": 1 if "gpus_per_worker" in settings else 0})
