"""Metrics over a whole set. They agree with scikit-learn's, which take too long to import and to call each round."""

import math

import numpy as np


def class_scores(label: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Balanced accuracy over the classes that occur, and macro F1 over those that occur or are predicted."""
    classes = max(label.max(), predicted.max()) + 1
    hits, occurring, chosen = (np.bincount(x, minlength=classes) for x in (label[label == predicted], label, predicted))
    either = occurring + chosen
    return {
        "balanced_accuracy": float((hits[occurring > 0] / occurring[occurring > 0]).mean()),
        "macro_f1": float((2 * hits[either > 0] / either[either > 0]).mean()),
    }


def area_under_roc(positive: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """The mean AUC of examples × classes, over the classes that have both a positive and a negative.

    A class's AUC is the chance that a positive scores above a negative, where a tie counts half.
    """
    areas = []
    # A copy with each class's scores side by side, which can be sorted in place and quickly.
    for ranked, is_positive in zip(scores.T.copy(), positive.T, strict=True):
        own = ranked[is_positive]
        if 0 < (count := len(own)) < len(ranked):
            ranked.sort()
            own.sort()
            if math.isnan(ranked[-1]):
                return {"auc": math.nan}
            below = int((ranked.searchsorted(own) + ranked.searchsorted(own, "right")).sum()) / 2
            # Among themselves, the positives make up count² / 2 of that.
            areas.append((below - count**2 / 2) / (count * (len(ranked) - count)))
    return {"auc": sum(areas) / len(areas)} if areas else {}


def mean_average_precision(positive: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """The usual and the interpolated mAP of examples × classes, over the classes that have a positive."""
    precisions = [_average_precision(p, s) for p, s in zip(positive.T, scores.T, strict=True) if p.any()]
    if not precisions:
        return {}
    usual, interpolated = np.mean(precisions, axis=0)
    return {"map": float(usual), "map_interpolated": float(interpolated)}


def _average_precision(positive: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    order = np.argsort(-scores)
    thresholds = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))  # equal scores share a rank
    hits = np.cumsum(positive[order])[thresholds]
    precision = hits / (thresholds + 1)
    recall_gained = np.diff(hits, prepend=0) / hits[-1]
    return recall_gained @ precision, recall_gained @ np.maximum.accumulate(precision[::-1])[::-1]
