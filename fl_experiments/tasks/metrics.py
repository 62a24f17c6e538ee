"""Metrics over a whole set. They agree with scikit-learn's, which take too long to import and to call each round."""

import math

import numpy as np


def class_scores(label: np.ndarray, predicted: np.ndarray) -> dict[str, float]:
    """Balanced accuracy over the classes that occur, and macro F1 over those that occur or are predicted."""
    classes = max(label.max(), predicted.max()) + 1
    hits = np.bincount(label[label == predicted], minlength=classes)
    support = np.bincount(label, minlength=classes)
    recalls = hits[support > 0] / support[support > 0]
    f1 = macro_f1(hits, support, np.bincount(predicted, minlength=classes))
    return {"balanced_accuracy": float(recalls.mean())} | f1


def macro_f1(hits: np.ndarray, support: np.ndarray, predictions: np.ndarray) -> dict[str, float]:
    """From each class's counts of true positives, labels and predictions. Classes with none are left out."""
    total = support + predictions
    if not total.any():
        return {}
    return {"macro_f1": float((2 * hits[total > 0] / total[total > 0]).mean())}


def area_under_roc(positive: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """The mean AUC of examples × classes, over the classes that have both a positive and a negative.

    A class's AUC is the chance that a positive scores above a negative, where a tie counts half.
    """
    areas = []
    # A copy with each class's scores side by side, which can be sorted in place and quickly.
    for ranked, is_positive in zip(scores.T.copy(), positive.T, strict=True):
        positives = ranked[is_positive]
        count = len(positives)
        if count in (0, len(ranked)):
            continue
        ranked.sort()
        positives.sort()
        if math.isnan(ranked[-1]):
            return {"auc": math.nan}
        # The scores below each positive's, with ties as halves. The positives themselves make up count² / 2 of them.
        below = int((ranked.searchsorted(positives) + ranked.searchsorted(positives, "right")).sum()) / 2
        areas.append((below - count**2 / 2) / (count * (len(ranked) - count)))
    return {"auc": sum(areas) / len(areas)} if areas else {}


def mean_average_precision(positive: np.ndarray, scores: np.ndarray) -> dict[str, float]:
    """The usual and the interpolated mAP of examples × classes, over the classes that have a positive."""
    by_class = zip(positive.T, scores.T, strict=True)
    precisions = [_average_precision(is_positive, column) for is_positive, column in by_class if is_positive.any()]
    if not precisions:
        return {}
    usual, interpolated = np.mean(precisions, axis=0)
    return {"map": float(usual), "map_interpolated": float(interpolated)}


def _average_precision(positive: np.ndarray, scores: np.ndarray) -> tuple[float, float]:
    """One class's usual and interpolated average precision."""
    order = np.argsort(-scores)
    thresholds = np.flatnonzero(np.append(np.diff(scores[order]) != 0, True))  # equal scores share a rank
    hits = np.cumsum(positive[order])[thresholds]
    precision = hits / (thresholds + 1)
    recall_gained = np.diff(hits, prepend=0) / hits[-1]
    best_from_here_on = np.maximum.accumulate(precision[::-1])[::-1]
    return recall_gained @ precision, recall_gained @ best_from_here_on
