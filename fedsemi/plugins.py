"""What a mechanism, an attack or a canary of your own needs. See docs/plugins.md."""

from fedsemi.core.attack import Attack, Observer, Scorer
from fedsemi.core.auditor import Auditor, Contribution
from fedsemi.core.canary import Canary, Candidates
from fedsemi.core.claims import Guarantee
from fedsemi.core.mechanism import Mechanism, Memory, Release, StepPrivacy, Sums, Window, clip_factors
from fedsemi.core.releases import Releases
from fedsemi.core.rng import Rng
from fedsemi.core.settings import Table as Options
from fedsemi.core.shards import Shards
from fedsemi.core.updates import Updates
from fedsemi.core.view import View
from fedsemi.simulator.mechanisms.central import Central
from fedsemi.simulator.mechanisms.dp_sgd import DpSgd
from fedsemi.simulator.mechanisms.local import Local
from fedsemi.stats.accounting import EpsilonDelta, GaussianReleases

__all__ = [
    "Attack",
    "Auditor",
    "Canary",
    "Candidates",
    "Central",
    "Contribution",
    "DpSgd",
    "EpsilonDelta",
    "GaussianReleases",
    "Guarantee",
    "Local",
    "Mechanism",
    "Memory",
    "Observer",
    "Options",
    "Release",
    "Releases",
    "Rng",
    "Scorer",
    "Shards",
    "StepPrivacy",
    "Sums",
    "Updates",
    "View",
    "Window",
    "clip_factors",
]
