"""Softmax regression on made-up rows, in NumPy."""

import numpy as np

FEATURES, CLASSES, ROWS = 64, 10, 40
CLIP, COHORT = 0.5, 5


def rows_of(partition):
    rng = np.random.default_rng(partition)
    labels = rng.integers(CLASSES, size=ROWS)
    return (np.eye(FEATURES)[labels] + 0.3 * rng.normal(size=(ROWS, FEATURES))).astype("f4"), labels


def initial():
    return [np.zeros((CLASSES, FEATURES), "f4"), np.zeros(CLASSES, "f4")]


def trained(arrays, partition, rate=1.0):
    (weight, bias), (features, labels) = arrays, rows_of(partition)
    for batch in np.random.permutation(ROWS).reshape(4, -1):
        logits = features[batch] @ weight.T + bias
        odds = np.exp(logits - logits.max(1, keepdims=True))
        error = (odds / odds.sum(1, keepdims=True) - np.eye(CLASSES)[labels[batch]]) / len(batch)
        weight, bias = weight - rate * error.T @ features[batch], bias - rate * error.sum(0)
    return [weight.astype("f4"), bias.astype("f4")]


def flat(arrays):
    return np.concatenate([array.ravel() for array in arrays]).astype(float)


def shaped(vector):
    return [vector[:-CLASSES].reshape(CLASSES, FEATURES).astype("f4"), vector[-CLASSES:].astype("f4")]


def clipped(update):
    return update * CLIP / max(np.linalg.norm(update), CLIP)
