"""Configurations of Flower's own strategies and DP wrappers.

The wrappers add noise z·C/n to whatever the inner strategy returns. That is right only for a plain average of
exactly n equally weighted updates.
"""

from flwr.clientapp.mod import LocalDpMod, fixedclipping_mod
from flwr.serverapp.strategy import (
    DifferentialPrivacyClientSideFixedClipping,
    DifferentialPrivacyServerSideAdaptiveClipping,
    DifferentialPrivacyServerSideFixedClipping,
    FedAdagrad,
    FedAdam,
    FedAvg,
    FedAvgM,
    FedMedian,
    Krum,
)

CLIP_NORM, COHORT = 0.5, 5


def no_metrics(replies, weighted_by_key):
    return None


def cohort(size=COHORT):
    """Exactly `size` clients train in each round, none evaluates, and no metric is released."""
    return {
        "fraction_train": 1e-9,
        "min_train_nodes": size,
        "fraction_evaluate": 0.0,
        "train_metrics_aggr_fn": no_metrics,
    }


def wrapped(strategy, noise_multiplier=1.0, clients=COHORT):
    return DifferentialPrivacyServerSideFixedClipping(strategy, noise_multiplier, CLIP_NORM, clients)


class EqualWeights(FedAvg):
    def aggregate_train(self, server_round, replies):
        replies = list(replies)
        for reply in replies:
            reply.content["metrics"]["num-examples"] = 1
        return super().aggregate_train(server_round, replies)


def sound():
    return wrapped(EqualWeights(**cohort()))


def weighted():
    return wrapped(FedAvg(**cohort()))


def low_noise():
    return wrapped(EqualWeights(**cohort()), noise_multiplier=0.8)


def few_replies():
    return wrapped(EqualWeights(**cohort(2)), clients=10)


def fedadam():
    return wrapped(FedAdam(**cohort()))


def fedadagrad():
    return wrapped(FedAdagrad(**cohort()))


def server_rate():
    return wrapped(FedAvgM(**cohort(), server_learning_rate=3.0))


def momentum():
    return wrapped(FedAvgM(**cohort(), server_momentum=0.9))


def median():
    return wrapped(FedMedian(**cohort()))


def krum():
    return wrapped(Krum(**cohort()))


def with_metrics():
    return wrapped(EqualWeights(fraction_train=1e-9, min_train_nodes=COHORT, fraction_evaluate=0.1))


def adaptive():
    """Every update is clipped, so the norm shrinks before the noise is sized by it."""
    return DifferentialPrivacyServerSideAdaptiveClipping(
        EqualWeights(**cohort()), 1.0, COHORT, initial_clipping_norm=0.02, clipped_count_stddev=2.0
    )


def client_side_clipping():
    return DifferentialPrivacyClientSideFixedClipping(EqualWeights(**cohort()), 1.0, CLIP_NORM, COHORT)


def plain_average():
    return EqualWeights(**cohort())


def one_heavy_client(message, context, call_next):
    reply = call_next(message, context)
    if context.node_config["partition-id"] == 0:
        reply.content["metrics"]["num-examples"] *= 10
    return reply


clipping_mod = fixedclipping_mod
# At this ε and δ, LocalDpMod's noise is 1.0 times `sensitivity`.
local_noise = LocalDpMod(CLIP_NORM, sensitivity=CLIP_NORM, epsilon=4.8448, delta=1e-5)
little_local_noise = LocalDpMod(CLIP_NORM, sensitivity=CLIP_NORM / 10, epsilon=4.8448, delta=1e-5)
