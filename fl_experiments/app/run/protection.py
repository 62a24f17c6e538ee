"""Readies a run's differential privacy: its secret key, its δ, and the refusal of what ε would not cover."""

import logging
import math
import secrets
from pathlib import Path

import numpy as np

from fl_experiments.app.config.job import Config
from fl_experiments.app.config.targets import is_option
from fl_experiments.app.run.build_data import traits_of
from fl_experiments.core import ranks
from fl_experiments.data.federation import Federation
from fl_experiments.data.files.tables.table import as_names, name_key
from fl_experiments.data.private import not_private, private_server_rows, require_public_classes
from fl_experiments.data.roles import TRAINING_ROLES, Role
from fl_experiments.errors import InputError
from fl_experiments.parts.privacy.gaussian import DEFAULT_DELTA, GaussianPrivacy
from fl_experiments.records import checkpoints
from fl_experiments.records.storage import write_atomically

log = logging.getLogger(__name__)

KEY_BYTES = 32


def protect(privacy: GaussianPrivacy, config: Config, federation: Federation, secret: bytes | None) -> None:
    """Refuse what would reach the model's files without noise, and set the noise's key: `secret`, or a new one."""
    if federation.is_protected:
        _refuse_uses_without_noise(privacy, config, federation)
    if federation.is_protected or not privacy.seeded:
        privacy.secret = ranks.from_first(secret or secrets.token_bytes(KEY_BYTES))


def lower_delta(privacy: GaussianPrivacy, federation: Federation) -> None:
    """Keep δ below one over the number of units. At that δ, a run that published one of them whole would pass."""
    by_client = privacy.unit == "client"
    units = len(federation.trainable) if by_client else int(federation.is_training_data.sum())
    if privacy.delta * units < 1:
        return
    below = 10.0 ** -(math.floor(math.log10(units)) + 1)
    if privacy.delta != DEFAULT_DELTA:
        raise InputError(
            f"privacy.delta={privacy.delta:g} protects nobody among {units:,} {privacy.unit}s, since it would allow "
            f"publishing one of them. Set privacy.delta={below:g}, or lower."
        )
    log.info("Privacy: δ is lowered to %g, below one over the %s %ss", below, f"{units:,}", privacy.unit)
    privacy.delta = below


def _refuse_uses_without_noise(privacy: GaussianPrivacy, config: Config, federation: Federation) -> None:
    if federation.spec.is_forecast and privacy.unit != "client":
        raise InputError(
            "privacy=example protects one window, but each step of a series lies in many, so ε would not hold for it. "
            "Use privacy=central or privacy=local. If the data needs no protection, set data.public=true."
        )
    if federation.spec.is_forecast and not federation.natural:
        raise InputError(
            "This privacy protects one client, but the partition deals a series' overlapping windows to many, so ε "
            "would hold for no step of it. Name each series' owner in data.client, and remove the partition. If the "
            "data needs no protection, set data.public=true."
        )
    has_plateau = any(is_option(config[key], "scheduler/plateau") for key in ("scheduler", "server_scheduler"))
    uses = [
        (config["augment"]["subtract_mean"], "the channels' means", "Give public ones in augment.mean"),
        (config["replay"]["fraction"], "the server's gradients", "Remove replay.fraction"),
        (config["select"]["patience"], "the round at which to stop", "Remove select.patience"),
        (config["select"]["fall_back"], "the choice of the model to return to", "Remove select.fall_back"),
        (has_plateau, "the rate", "Use another schedule than plateau"),
        (config["faults"]["kind"] == "backdoor", "the backdoor's trigger", "Choose another faults.kind"),
    ]
    for applies, what, fix in uses:
        if applies:
            raise not_private(what, fix)
    if traits_of(config).server_fraction and (federation.role[federation.is_training_data] == Role.SERVER).any():
        raise private_server_rows(federation.spec)
    _refuse_private_class_names(privacy, config, federation)


def _refuse_private_class_names(privacy: GaussianPrivacy, config: Config, federation: Federation) -> None:
    """The names of the classes are stored with the model, so they must not give a row or client away."""
    label_columns = set(map(name_key, as_names(config["data"].get("label"))))
    are_columns = set(map(name_key, federation.spec.names)) <= label_columns
    if federation.spec.target == "regression" or are_columns:  # the config holds those names anyway
        return
    if federation.spec.target == "segmentation":  # the classes count from 0, are 0 and 255, or stand in the config
        return
    rows = np.flatnonzero(np.isin(federation.role, TRAINING_ROLES))
    clients = federation.client if privacy.unit == "client" and federation.natural else None
    require_public_classes(federation.spec, federation.rows, rows, clients)


def stored_secret(config: Config, folder: Path) -> bytes | None:
    """The key with which a run goes on, or None if it needs none or a new one.

    After a change of code or data, rounds that are done again must not get the same noise, which would cancel.
    """
    try:
        secret = (folder / checkpoints.SECRET).read_bytes()
    except OSError:
        return None
    return secret if len(secret) == KEY_BYTES and not config["allow_changed"] else None


def save_secret(privacy: GaussianPrivacy | None, folder: Path) -> None:
    """Write the run's key, if it has one, so that only its owner can read it."""
    if privacy is not None and privacy.secret is not None:
        write_atomically(folder / checkpoints.SECRET, privacy.secret, durable=True, mode=0o600)
