"""What earlier formats stored in another way than today's. No other module knows their layouts.

Checkpoints are brought up to date as they are read. For configs, `app/config/upgrade.py` applies the tables here.
"""

import json
from pathlib import Path
from typing import Any

_PATHS = json.loads(Path(__file__).with_name("released_targets.json").read_bytes())
RELEASED_TARGETS = {f"fl_experiments.{path}": f"fl_experiments/{option}" for path, option in _PATHS.items()}
"""Formats 1 and 2 named a built-in option by its import path. This table is complete, so files are free to move."""

BEFORE_THE_KEY: dict[tuple[str, str], dict[str, Any]] = {
    ("model", "hf_classifier"): {"head": "by_position"},
    ("model", "hf_image_classifier"): {"head": "by_position", "align_crop": False},
    ("algo", "apfl"): {"adaptive": True, "alpha_steps": None},
    ("algo", "fedproto"): {"predict": "all_prototypes"},
    ("algo", "ifca"): {"start": "reinitialised"},
    ("aggregator", "krum"): {"tie_tolerance": 0.0},
    ("aggregator", "bulyan"): {"tie_tolerance": 0.0},
    ("mixing", "nnm"): {"tie_tolerance": 0.0},
}
"""For each (group, option), the values with which its newer keys do what runs did before those keys existed."""
