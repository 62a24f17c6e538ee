"""What earlier formats stored in another way than today's. No other module knows their layouts.

Checkpoints are brought up to date as they are read. For configs, `app/config/upgrade.py` applies the tables here.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from fl_experiments.records.outcome import read_result

_PATHS = json.loads(Path(__file__).with_name("released_targets.json").read_bytes())
RELEASED_TARGETS = {f"fl_experiments.{path}": f"fl_experiments/{option}" for path, option in _PATHS.items()}
"""Formats 1 and 2 named a built-in option by its import path. This table is complete, so files are free to move."""

BEFORE_THE_KEY: dict[tuple[str, str], dict[str, Any]] = {
    ("model", "hf_classifier"): {"head": "by_position"},
    ("model", "hf_image_classifier"): {"head": "by_position", "align_crop": False},
    ("algo", "apfl"): {"adaptive": True, "alpha_steps": None},
    ("algo", "fedproto"): {"predict": "all_prototypes"},
    ("algo", "fedbuff"): {"buffer": 10},  # these three were the code's defaults, for a user's file that left them out
    ("algo", "fedasync"): {"mu": 0.0},
    ("algo", "pfedme"): {"personal_decay": 0.0},
    ("algo", "ifca"): {"start": "reinitialised"},
    ("aggregator", "krum"): {"tie_tolerance": 0.0},
    ("aggregator", "bulyan"): {"tie_tolerance": 0.0},
    ("mixing", "nnm"): {"tie_tolerance": 0.0},
}
"""For each (group, option), the values with which its newer keys do what runs did before those keys existed."""


def with_current_layout(checkpoint: dict[str, Any]) -> dict[str, Any]:
    """A checkpoint as today's trainer writes it. Earlier ones held the state of all parts side by side."""
    old = checkpoint.get("trainer")
    if old is None or "parts" in old:
        return checkpoint
    parts = {"dp_sgd": old["ledger"]} if "ledger" in old else {}
    if "pipeline" not in old:  # centralized training
        return checkpoint | {"trainer": old | {"parts": parts}}
    pipeline = old["pipeline"]
    parts |= {
        "method": {"has_acted": old.get("has_acted", True)},  # format 1 does not say, so nothing is claimed
        "clock": {"now": old.get("simulated_seconds", 0.0), "has_arrivals": old.get("has_arrivals", True)},
        "privacy": {"noise": old.get("noise"), "clip": old.get("clip"), "releases": old["visits"]},
        "aggregation": {
            "late": pipeline["late"],
            "late_log_weights": pipeline["late_log_weights"],
            "late_senders": {},
            "memory": pipeline.get("reducer_memory", {}),
        },
        "traffic": old["bytes"],
        "replay": old["replay"],
    }
    if "queue" in old:
        parts["queue"] = {"events": old["queue"], "versions": old["versions"]}
    server = {"server_memory": old.get("server_memory") or {}, "server_models": old.get("server_models")}
    client_state = old.get("client_state") or _client_state_of_format_1(old["client_memory"])
    trainer = old | server | {"server_others": {}, "client_state": client_state, "parts": parts}
    name = "Federated" if checkpoint["trainer_name"] == "Buffered" else checkpoint["trainer_name"]
    return checkpoint | {"trainer": trainer, "trainer_name": name}


def fixed_choices(checkpoint: Mapping[str, Any]) -> dict[str, Any]:
    """What a run chose at its start, and keeps when it resumes. Before format 3, only its result names the engine."""
    return {"engine": read_result(checkpoint["folder"]).get("engine"), **checkpoint["fixed"]}


def _client_state_of_format_1(memory: dict[str, Any]) -> dict[str, Any]:
    """Format 1 held all values inside the checkpoint. They become the content of shards that have no file yet."""
    contents = [values | {"name": name, "versions": [1] * len(values["clients"])} for name, values in memory.items()]
    return {"version": 1, "shards": [], "contents": contents}


def direction_before_declarations(metric: str) -> str:
    """`max` or `min`, as releases guessed from a metric's name before their checkpoints stored the direction.

    Such a run resumes with the same direction, even if the guess was wrong.
    """
    words = metric.rpartition("/")[2].split("_")
    return "max" if {"loss", "perplexity", "rmse", "mae", "error", "std"}.isdisjoint(words) else "min"
