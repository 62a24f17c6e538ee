import dataclasses
import json

import numpy as np


def encoded(dataset, train=None):
    """All rows as one batch, and the spec as it comes back from a saved model."""
    everything = np.arange(dataset.size)
    if train is None:
        train = everything if dataset.is_test is None else everything[~dataset.is_test]
    client = np.zeros(dataset.size, np.int64) if dataset.client is None else dataset.client
    rows, spec = dataset.encode(np.asarray(train), client)
    return rows.take(everything), dataclasses.replace(spec, encoding=json.loads(json.dumps(spec.encoding)))


def whole(rows):
    return rows.take(np.arange(len(rows)))


def write(path, content):
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path
