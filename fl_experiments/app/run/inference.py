"""Rebuilds a trained model from its folder, and applies it to a new file."""

import sys
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch import Tensor, nn

from fl_experiments.app.config.targets import is_option, locate, own_folders, require_trusted
from fl_experiments.app.datasets import is_torch_dataset, new_rows
from fl_experiments.app.run.build import build_context, other_contexts
from fl_experiments.app.run.personal import PersonalModels
from fl_experiments.app.run.preparation import refuse_calls, with_preparation
from fl_experiments.app.run.stored import Description, no_global_model
from fl_experiments.core.layout import MAIN
from fl_experiments.data.files.images.pictures import ImageRows
from fl_experiments.data.partitions import Auto, Natural
from fl_experiments.data.row_ids import read_row_clients, read_row_ids
from fl_experiments.data.rows import Batch, Rows
from fl_experiments.data.sources.instructions import Conversations
from fl_experiments.data.sources.series import LastWindows
from fl_experiments.data.sources.words import Sentences
from fl_experiments.data.unseen import read_unseen
from fl_experiments.engines import machine
from fl_experiments.engines.feed import prepared
from fl_experiments.engines.loop.engine import LoopEngine
from fl_experiments.errors import InputError
from fl_experiments.records import checkpoints
from fl_experiments.records.weights import ORIGINS, load_weights
from fl_experiments.tasks.answers import answers, conversations_in
from fl_experiments.tasks.context import TrainingContext
from fl_experiments.tasks.sequences import sum_by_row

Predictor = Callable[[TrainingContext, Rows, np.ndarray], pd.DataFrame]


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
        The model, on the CPU and in eval mode. It crops and normalises its inputs as evaluation does. For a table it
        takes encoded rows, so use `predict_file` on the table's own cells.

    Raises:
        InputError: The folder holds no run, its weights are damaged, or its config names code that is not trusted.
            Or no client is named, and the run has no global model.

    Example:
        >>> import fl_experiments as fl
        >>> trained = fl.run("rounds=1", quiet=True)
        >>> model = fl.load_model(trained.folder)
        >>> model.output.weight.shape
        torch.Size([10, 64])
    """
    stored = Description.read(Path(run))
    context, personal = _rebuild(stored, best, client is not None, config_dir, trust, model)
    if personal is not None:
        if client is None:
            raise no_global_model(stored.folder, f"Name a client, as in client={next(iter(personal.numbers))!r}.")
        with machine.preserve_global_state():
            context = personal.load(str(client))
        if personal.is_untrained(str(client)):
            return refuse_calls(context.module, f"{_untrained_message(str(client), personal)} Name another client.")
    ORIGINS[context.module] = stored.folder.absolute()
    return with_preparation(context.module, context.task)


def predict_file(
    run: str | Path,
    file: str | Path | torch.utils.data.Dataset[Any],
    *,
    best: bool = False,
    client: str | int | None = None,
    id_column: str | None = None,
    generate: bool | None = None,
    config_dir: str | Path | None = None,
    trust: Sequence[str] = (),
) -> pd.DataFrame:
    """Apply a run's global model, or a client's own, to a new file.

    If the run has no global model and no client is named, each row gets the model of the client that it names. A run
    that has not finished gives its newest checkpoint, and says so on stderr.

    Args:
        run: The run's folder.
        file: Data of the kind that the run trained on. It is read and encoded as that was, and needs no labels.
            For a run on a torch Dataset, it may be another such Dataset.
        best: Take the model of the best round on validation data, not that of the last round.
        client: The name of a client whose personal model to take, if the run's algorithm keeps such models.
        id_column: A column of the file to put in front of the result, as text. For arrays it names an array, and for
            images it is "file".
        generate: Whether a language model answers each prompt, in the column `answer`. By default it does if the run
            had `eval.generate`, or if the file has no responses.
        config_dir: The folder with the code of your own model or task, if that is not the working folder.
        trust: Installed packages whose code the run's config may name.

    Returns:
        A row for each of the file's rows, sequences, steps, lines or words. Classification gives `prediction` and a
        column `p(CLASS)` for each class, regression gives the targets in their own units, and a language model gives
        `tokens`, `loss` and `perplexity`, or only `answer` if the file has no responses to score.
        Segmentation gives each `mask` as an array. A forecast has a row for each series and each step after its last.

    Raises:
        InputError: The file does not match the run's data, the run cannot be loaded, or a row has no trained model.
    """
    is_dataset = is_torch_dataset(file) and not isinstance(file, pd.DataFrame | pd.Series | list)
    if not isinstance(file, str | Path) and not is_dataset:
        raise InputError(f"predict_file takes a file's path, not a {type(file).__name__}. Save the data first.")
    stored = Description.read(Path(run))
    context, personal = _rebuild(stored, best, client is not None, config_dir, trust)
    if isinstance(file, str | Path):
        rows = read_unseen(str(file), stored.spec)
    else:
        if id_column is not None:
            raise InputError("id_column= is for files. Remove it: the predictions are in the order of the Dataset.")
        if personal is not None and client is None:
            raise no_global_model(stored.folder, "Name the client whose model to use, with client=NAME.")
        rows = new_rows(file, stored.spec)
        file = type(file).__name__
    if stored.spec.target == "segmentation" and isinstance(rows, ImageRows):
        id_column = id_column or "file"
    ids = None if id_column is None else read_row_ids(file, stored.spec, rows, id_column)

    predict = _predictor(stored, rows, generate)
    if personal is None:
        table = predict(context, rows, np.arange(len(rows)))
    else:
        clients = _clients_of_rows(stored, file, rows) if client is None else np.full(len(rows), str(client), object)
        table = _personal_predictions(personal, rows, clients, predict)

    table = rows.forecasts(table) if isinstance(rows, LastWindows) else table.reset_index(drop=True)
    if isinstance(rows, Sentences):
        table["step"] = table.groupby("sequence").cumcount()
        table.insert(2, "word", [word for sentence in rows.words for word in sentence])
    if ids is not None:
        by_step = stored.spec.labels_per_step and "step" in table
        values = ids.of_steps() if by_step else ids.of_rows()
        if isinstance(rows, Sentences):
            values = ids.values[table["sequence"]]
        table.insert(0, f"{id_column} (id)" if id_column in table else id_column, values)
    return table


def _predictor(stored: Description, rows: Rows, generate: bool | None) -> Predictor:
    """What to do with the rows: apply the model to them, let it answer them, or both."""
    scoring = stored.config["eval"]
    lacks_responses = isinstance(rows, Conversations) and not any(turn.is_response for turn in chain(*rows.messages))
    if generate is None:
        generate = scoring["generate"] or lacks_responses
    if not generate:
        return _predictions
    conversations = conversations_in(rows, "--generate")

    def with_answers(context: TrainingContext, rows: Rows, index: np.ndarray) -> pd.DataFrame:
        table = pd.DataFrame(index=index) if lacks_responses else _predictions(context, rows, index)
        size = scoring["batch_size"] or _sequences_at_once(context)
        table.insert(0, "answer", answers(context, conversations, index, scoring["max_new_tokens"], size))
        return table

    return with_answers


def _sequences_at_once(context: TrainingContext) -> int:
    return context.work.micro_batch_size or context.work.batch_size or 16


def _rebuild(
    stored: Description,
    best: bool,
    wants_personal: bool,
    config_dir: str | Path | None,
    trust: Sequence[str],
    given: nn.Module | None = None,
) -> tuple[TrainingContext, PersonalModels | None]:
    """The run's module with the server's weights. The clients' models come too, if they are wanted or the only ones."""
    config = stored.config
    folder = stored.folder
    if "given" in config["model"] and given is None:
        raise InputError("This run got its model from Python. Build it again, and call load_model(folder, model=...).")
    if best and not is_option(config["privacy"], "privacy/none"):
        print("Warning: the best round was chosen by scores without noise, which ε does not cover.", file=sys.stderr)
    code_folders = own_folders(config_dir)
    require_trusted({key: config[key] for key in ("model", "task", "loss", "optimizer")}, trust, code_folders, folder)
    with machine.preserve_global_state():
        cpu = machine.cpu(dtype=config["device"]["dtype"])
        context = build_context(config, stored.spec, stored.crop, cpu, given)
        load_weights(context.module, folder / checkpoints.BEST if best else folder)
        if not wants_personal and stored.has_global_model(context.layout, trust, code_folders):
            return context, None
        require_trusted(config, trust, code_folders, folder)
        others = other_contexts(config, stored.spec, stored.crop, cpu, context)
        return context, PersonalModels(folder, best, config, {MAIN: context} | others)


def _clients_of_rows(stored: Description, file: str | Path, rows: Rows) -> np.ndarray:
    """The name of each row's client. A partition that dealt the rows out anew has other clients than the file."""
    config = stored.config
    by_name = "Name the client whose model to use, with --client NAME or client=NAME."
    if locate(config["partition"], "partition").func not in (Auto, Natural):
        raise no_global_model(stored.folder, by_name)
    column = config["data"].get("client")
    clients = read_row_clients(file, stored.spec, rows, column)
    if clients is None:
        by_column = f" Or give {file} the column '{column}', with each row's client." if column else ""
        raise no_global_model(stored.folder, by_name + by_column)
    return clients


def _personal_predictions(
    personal: PersonalModels, rows: Rows, clients: np.ndarray, predict: Predictor
) -> pd.DataFrame:
    """The predictions of each row's own client, in the order of the rows."""
    rows_by_client = pd.Series(clients).groupby(clients, sort=False).indices
    for client in rows_by_client:
        if personal.is_untrained(client):
            raise InputError(
                f"{_untrained_message(client, personal)} Leave out its rows, or name another client's model."
            )
    parts = []
    for client, index in rows_by_client.items():
        with machine.preserve_global_state():
            context = personal.load(client)
        parts.append(predict(context, rows, index))
    return pd.concat(parts).sort_index(kind="stable")


def _untrained_message(client: str, personal: PersonalModels) -> str:
    return f"The client '{client}' had not trained by round {personal.round}, so its own layers are still random."


@torch.no_grad()
def _predictions(context: TrainingContext, rows: Rows, index: np.ndarray) -> pd.DataFrame:
    """What the module predicts for these rows, in evaluation's own way. The frame's index holds their numbers."""
    spec = context.task.spec
    engine = LoopEngine(context)
    size = _sequences_at_once(context) if spec.sequential or spec.target == "segmentation" else 256
    context.module.eval()
    parts = []
    for start in range(0, len(index), size):
        chosen = index[start : start + size]
        batch = prepared(context, rows.take(chosen), chosen.astype(np.uint64), training=False)
        if spec.labels_per_step:  # chunks of time carry their labels along
            batch["y"] = torch.zeros(batch["x"].shape[:2])
        columns = dict(_columns(context, engine.predict(batch), batch, chosen))
        by_step = spec.labels_per_step and "step" in columns
        parts.append(pd.DataFrame(columns, index=columns["sequence"] if by_step else chosen))
    return pd.concat(parts)


def _columns(context: TrainingContext, output: Any, batch: Batch, index: np.ndarray) -> Iterator[tuple[str, Any]]:
    """The name and the values of each column that the model's output on a batch gives."""
    spec = context.task.spec
    output = context.full_precision(output)
    if not isinstance(output, Tensor):
        raise InputError("Prediction needs a model that gives one tensor. Use load_model, and call the model yourself.")
    if spec.target == "tokens":
        measured = context.task.measure(output, batch)
        tokens = measured["judged"]
        loss = sum_by_row(measured["token_nll"], torch.arange(output.shape[1]) < tokens[:, None])
        yield "tokens", tokens.numpy()
        yield "loss", loss.numpy()
        yield "perplexity", (loss / tokens).exp().numpy()
        return
    if spec.target == "segmentation":
        values = np.array([int(name) for name in spec.names or range(spec.outputs)])
        smallest_type = np.result_type(*map(np.min_scalar_type, values))
        masks = values.astype(smallest_type)[output.argmax(1).numpy()]
        yield "mask", pd.Series(list(masks), index)
        yield from ((f"share({value})", (masks == value).mean((1, 2))) for value in values)
        return
    if output.dim() == 3 and spec.labels_per_step:
        real = batch.get("labelled", torch.arange(output.shape[1]) < batch["length"][:, None])
        sequence, step = real.numpy().nonzero()
        yield "sequence", index[sequence]
        yield "step", step
        output = output[real]
    elif output.dim() == 3:
        output = output[torch.arange(len(output)), batch["length"] - 1]
    names = spec.names or [str(number) for number in range(spec.outputs)]
    output = output[:, : spec.outputs]
    if spec.target == "regression":
        values = output.double().numpy() * np.array(spec.target_scale or 1) + np.array(spec.target_shift or 0)
        yield from zip(names, values.T, strict=True)
        return
    probabilities = (output.softmax(1) if spec.target == "class" else output.sigmoid()).numpy()
    if spec.target == "class":
        yield "prediction", np.array(names)[probabilities.argmax(1)]
    else:
        yield "prediction", [";".join(np.array(names)[row > 0.5]) for row in probabilities]
    yield from zip((f"p({name})" for name in names), probabilities.T, strict=True)
