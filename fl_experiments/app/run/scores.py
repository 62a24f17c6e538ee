"""What the log says of a finished run."""

import logging

import numpy as np

from fl_experiments.app.run.execution import Execution, Result

log = logging.getLogger(__name__)

LISTED_CLIENTS = 12
"""Each client's score is logged if there are no more clients than this."""
_LOGGED_METRICS = (
    *("accuracy", "loss", "auc", "map", "perplexity", "loss_per_query", "rmse", "r2", "epsilon", "success_rate"),
    *("naive_rmse", "dice", "image_dice", "mean_iou", "token_accuracy", "entity_f1", "exact_match", "rouge_l"),
)


def log_scores(execution: Execution, result: Result) -> None:
    """Log the saved model's main metrics, the best round, and each client's score if the clients are few."""
    federation = execution.setup.federation
    scores_tokens = federation.spec.scores_tokens
    unit = "round" if result["rounds"] == 1 else "rounds"
    log.info("Finished %d %s in %.1f s", result["rounds"], unit, result["seconds"]["total"])
    _log_main_metrics(result, scores_tokens)
    if not execution.trainer.has_global_model:
        log.info("  There is no global model to score or export, since the clients keep layers to themselves.")
        if unscored := execution.trainer.evaluator.sets_without_personal_scores():
            log.warning("The rows of %s belong to no client's model, so they are not scored.", " and ".join(unscored))
    if "simulated/seconds" in result["metrics"]:
        log.info("  %-14s %.1f s", "simulated time", result["metrics"]["simulated/seconds"])
    if "saved_round" in result:
        log.info("  These are the scores of round %d, the best, whose model is saved.", result["saved_round"])
    elif "best" in result and "privacy/epsilon" not in result["metrics"]:  # that choice would be outside of ε
        _log_best_round(result, scores_tokens)
    may_name_clients = federation.natural and not federation.is_protected
    if may_name_clients and len(federation.names) <= LISTED_CLIENTS:
        _log_clients(execution)


def _log_main_metrics(result: Result, scores_tokens: bool) -> None:
    """Log a line for each section of the metrics, such as `val` and `test/personal`."""
    lines: dict[str, list[str]] = {}
    for name, value in result["metrics"].items():
        section, _, metric = name.rpartition("/")
        if metric == "accuracy" and scores_tokens:
            if f"{section}/token_accuracy" in result["metrics"]:
                continue
            metric = "token_accuracy"  # an earlier release recorded it
        is_main = metric in _LOGGED_METRICS or metric.startswith("tpr_at_")
        if is_main and not section.startswith(("train", "replay")):
            unit = f" per {result['epsilon_unit']}" if name == "privacy/epsilon" else ""
            lines.setdefault(section, []).append(f"{metric} {value:.4f}{unit}")
    for section, scores in lines.items():
        log.info("  %-14s %s", section, "  ".join(scores))


def _log_best_round(result: Result, scores_tokens: bool) -> None:
    metric = result["select"]["metric"]
    best = result["best"]
    scores = []
    for name in (metric, metric.replace("val/", "test/", 1)):
        if (value := best["metrics"].get(name)) is not None:
            label = name.replace("/accuracy", "/token_accuracy") if scores_tokens else name
            scores.append(f"{label} {value:.4f}")
    log.info("  best round %d: %s", best["round"], "  ".join(scores))


def _log_clients(execution: Execution) -> None:
    """Log each client's main score in the last evaluation."""
    if (evaluation := execution.loop.evaluation) is None:
        return
    federation = execution.setup.federation
    evaluator = execution.trainer.evaluator
    columns = evaluation.by_client
    if execution.loop.main_score in ("map", "entity_f1", "rmse", "dice"):
        metric = execution.loop.main_score
        columns = evaluator.all_by_client(evaluation)
    elif execution.setup.scoring.generate:
        metric = "exact_match"
    else:
        metric = "token_accuracy" if federation.spec.scores_tokens else "accuracy"
    if not any(name.endswith(metric) for name in columns):
        metric = "loss"

    for position, client in enumerate(evaluator.clients.tolist()):
        values = {name: column[position] for name, column in columns.items() if name.endswith(metric)}
        scores = "  ".join(f"{name} {value:.4f}" for name, value in values.items() if not np.isnan(value))
        log.info("  %-14s %s  (%d training rows)", federation.names[client], scores, federation.train.sizes[client])
