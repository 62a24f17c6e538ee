"""UCI Heart Disease, prepared as FLamby's Fed-Heart-Disease (Ogier du Terrail et al., 2022)."""

from dataclasses import replace

import numpy as np
import pandas as pd

from fl_experiments.data.dataset import Dataset
from fl_experiments.data.tensors import from_tensors
from fl_experiments.errors import InputError

_COLUMNS = ["hospital", "age", "sex", "cp", "trestbps", "chol", "fbs", "restecg", "thalach", "exang", "oldpeak", "num"]


def flamby_heart(path: str | None, scale: str, test_scale: str) -> Dataset:
    """The source `data=flamby_heart`.

    `scale` and `test_scale` say whose statistics standardise the training and the test rows: each hospital's own
    ("client"), or those of all training rows ("pooled").
    """
    from sklearn.model_selection import train_test_split

    try:
        table = pd.read_csv(path or "", usecols=_COLUMNS, na_values="?").dropna()
        table = table.astype(dict.fromkeys(_COLUMNS[1:], float))
    except (OSError, ValueError) as error:
        raise InputError(
            f"data.path={path} must be a CSV file with the columns {', '.join(_COLUMNS)} ({error})."
        ) from error
    hospital = table.pop("hospital").to_numpy(str)
    ill = table.pop("num").to_numpy() > 0
    x = pd.get_dummies(table, columns=["cp", "restecg"], drop_first=True).to_numpy(np.float32, copy=True)
    test = np.zeros(len(x), bool)
    for name in np.unique(hospital):
        rows = np.flatnonzero(hospital == name)
        strata = ill[rows] if np.bincount(ill[rows], minlength=2).min() > 2 else None
        _, test_rows = train_test_split(rows, train_size=0.66, random_state=43, stratify=strata)
        test[test_rows] = True

    scaled = {"pooled": _standardise(x, x[~test]), "client": np.empty_like(x)}
    for name in np.unique(hospital):
        is_there = hospital == name
        scaled["client"][is_there] = _standardise(x[is_there], x[is_there & ~test])
    y = ill[:, None].astype(np.float32)
    held_out = scaled[test_scale][test], y[test], hospital[test]
    dataset = from_tensors(scaled[scale][~test], y[~test], client=hospital[~test], test=held_out, task="multilabel")
    return replace(dataset, is_published=True)


def _standardise(x: np.ndarray, train: np.ndarray) -> np.ndarray:
    deviation = train.std(0, ddof=1)
    return (x - train.mean(0)) / np.where(deviation, deviation, 1)
