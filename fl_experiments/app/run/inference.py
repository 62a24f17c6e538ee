"""Rebuilds a trained model from its folder, and applies it to a new file."""

import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fl_experiments.app.config.targets import own_folders, require_trusted
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.app.run.build import build_context
from fl_experiments.app.run.personal import personal_model
from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Spec
from fl_experiments.data.row_ids import read_row_ids
from fl_experiments.data.rows import Batch
from fl_experiments.data.unseen import read_unseen
from fl_experiments.engines import machine
from fl_experiments.engines.feed import prepared
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.errors import InputError
from fl_experiments.records import checkpoints
from fl_experiments.records.storage import require_known_format
from fl_experiments.records.weights import load_weights
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.sequences import sum_by_row


def load_model(
    run: str | Path,
    *,
    best: bool = False,
    client: str | int | None = None,
    model: nn.Module | None = None,
    config_dir: str | Path | None = None,
    trust: Sequence[str] = (),
) -> nn.Module:
    """Rebuild a run's global model, or a client's own, from its folder.

    A run that has not finished gives its newest checkpoint, and says so on stderr.

    Args:
        run: The run's folder.
        best: Take the model of the best round on validation data, not that of the last round.
        client: The name of a client whose personal model to take, if the run's algorithm keeps such models.
        model: For a run that got its model from Python, such a module again. It is copied.
        config_dir: The folder with the code of your own model or task, if that is not the working folder.
        trust: Installed packages whose code the run's config may name.

    Returns:
        The model, on the CPU and in eval mode.

    Raises:
        InputError: The folder holds no run, its weights are damaged, or its config names code that is not trusted.

    Example:
        >>> import fl_experiments as fl
        >>> trained = fl.run("rounds=1", quiet=True)
        >>> model = fl.load_model(trained.folder)
        >>> model.output.weight.shape
        torch.Size([10, 64])
    """
    return _rebuild(Path(run), best, client, config_dir, trust, model)[0].module


def predict_file(
    run: str | Path,
    file: str | Path,
    *,
    best: bool = False,
    client: str | int | None = None,
    id_column: str | None = None,
    config_dir: str | Path | None = None,
    trust: Sequence[str] = (),
) -> pd.DataFrame:
    """Apply a run's global model, or a client's own, to a new file.

    A run that has not finished gives its newest checkpoint, and says so on stderr.

    Args:
        run: The run's folder.
        file: Data of the kind that the run trained on. It is read and encoded as that was, and needs no labels.
        best: Take the model of the best round on validation data, not that of the last round.
        client: The name of a client whose personal model to take, if the run's algorithm keeps such models.
        id_column: A column of the file to put in front of the result, as text. For arrays it names an array, and for
            images it is "file".
        config_dir: The folder with the code of your own model or task, if that is not the working folder.
        trust: Installed packages whose code the run's config may name.

    Returns:
        A row for each of the file's rows, sequences, steps or lines. Classification gives `prediction` and a column
        `p(CLASS)` for each class, regression gives the targets in their own units, and a language model gives
        `tokens`, `loss` and `perplexity`.

    Raises:
        InputError: The file does not match the run's data, or `load_model` would refuse the run.
    """
    if not isinstance(file, str | Path):
        raise InputError(f"predict_file takes a file's path, not a {type(file).__name__}. Save the data first.")
    context, spec = _rebuild(Path(run), best, client, config_dir, trust)
    rows, engine = read_unseen(str(file), spec), LoopEngine(context)
    ids = None if id_column is None else read_row_ids(file, spec, rows, id_column)
    size = (context.work.micro_batch_size or context.work.batch_size or 16) if spec.sequential else 256
    parts = []
    with torch.no_grad():
        for start in range(0, len(rows), size):
            index = np.arange(start, min(start + size, len(rows)))
            batch = prepared(context, rows.take(index), index.astype(np.uint64), training=False)
            if spec.labels_per_step:  # chunks of time carry their labels along
                batch["y"] = torch.zeros(batch["x"].shape[:2])
            parts.append(pd.DataFrame(dict(_columns(context, engine.predict(batch), batch, index))))
    found = pd.concat(parts, ignore_index=True)
    if ids is not None:
        by_step = spec.labels_per_step and "step" in found
        values = ids.of_steps() if by_step else ids.of_rows()
        found.insert(0, f"{id_column} (id)" if id_column in found else id_column, values)
    return found


def _rebuild(
    folder: Path,
    best: bool,
    client: str | int | None,
    config_dir: str | Path | None,
    trust: Sequence[str],
    given: nn.Module | None = None,
) -> tuple[TrainingContext, Spec]:
    try:
        saved = json.loads((folder / "config.json").read_bytes())
        require_known_format(saved["format"], folder)
        config = upgrade(saved)["config"]
        spec = Spec(**_tuples(saved["spec"]))
        crop = saved["crop"] and Crop(**_tuples(saved["crop"]))
        needed = {key: config[key] for key in ("model", "task", "loss", "optimizer")}
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{folder} has no readable config.json of a run. Name a run's folder.") from error
    if "given" in config["model"] and given is None:
        raise InputError("This run got its model from Python. Build it again, and call load_model(folder, model=...).")
    require_trusted(needed if client is None else config, trust, own_folders(config_dir), folder)
    with machine.as_guest():
        context = build_context(config, spec, crop, machine.cpu(dtype=config["device"]["dtype"]), given)
        load_weights(context.module, folder / checkpoints.BEST if best else folder)
        if client is not None:
            context.layout.write(personal_model(folder, best, config, context, str(client)))
    context.module.eval()
    return context, spec


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(each) if isinstance(each, list) else each for name, each in fields.items()}


def _columns(context: TrainingContext, output: Any, batch: Batch, index: np.ndarray) -> Iterator[tuple[str, Any]]:
    spec, output = context.task.spec, context.full_precision(output)
    if not isinstance(output, Tensor):
        raise InputError("Prediction needs a model that gives one tensor. Use load_model, and call the model yourself.")
    if spec.target == "tokens":
        measured = context.task.measure(output, batch)
        tokens = measured["judged"]
        loss = sum_by_row(measured["token_nll"], torch.arange(output.shape[1]) < tokens[:, None])
        yield from {"tokens": tokens.numpy(), "loss": loss.numpy(), "perplexity": (loss / tokens).exp().numpy()}.items()
        return
    if output.dim() == 3 and spec.labels_per_step:
        real = torch.arange(output.shape[1]) < batch["length"][:, None]
        sequence, step = real.numpy().nonzero()
        yield from {"sequence": index[sequence], "step": step}.items()
        output = output[real]
    elif output.dim() == 3:
        output = output[torch.arange(len(output)), batch["length"] - 1]
    names, output = spec.names or [str(number) for number in range(spec.outputs)], output[:, : spec.outputs]
    if spec.target == "regression":
        values = output.double().numpy() * np.array(spec.target_scale or 1) + np.array(spec.target_shift or 0)
        yield from zip(names, values.T, strict=True)
        return
    chances = (output.softmax(1) if spec.target == "class" else output.sigmoid()).numpy()
    if spec.target == "class":
        yield "prediction", np.array(names)[chances.argmax(1)]
    else:
        yield "prediction", [";".join(np.array(names)[row > 0.5]) for row in chances]
    yield from zip((f"p({name})" for name in names), chances.T, strict=True)
