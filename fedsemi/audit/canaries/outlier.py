"""The real candidate that stands out most."""

import torch

from fedsemi.audit.canary import Canary
from fedsemi.core.insertion import Insertion
from fedsemi.audit.study import Study
from fedsemi.simulator.local import everyone

_CLIENTS = 100
_RECORDS = 2_000
_VALUES_AT_ONCE = 2**25


def choose(study: Study, insertion: Insertion) -> Canary:
    count = _RECORDS if study.scenario.record_level else _CLIENTS
    candidates = study.mocks(study.split.candidates, count, "outliers")
    groups = everyone(candidates).split(max(_VALUES_AT_ONCE // study.system.model.size, 1))
    distances = [
        torch.cat([study.distances(study.units(round_, candidates, group)[0], round_) for group in groups])
        for round_ in insertion.spaced()
    ]
    return Canary.of_data(candidates.only(int(torch.stack(distances).sum(0).argmax())))
