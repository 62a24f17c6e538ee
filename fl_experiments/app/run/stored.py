"""What a run's config.json says about its model."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from fl_experiments.algorithms import Layout
from fl_experiments.app.config import schemas
from fl_experiments.app.config.job import Config
from fl_experiments.app.config.targets import make, own_folders, require_trusted, targets_in
from fl_experiments.app.config.upgrade import upgrade
from fl_experiments.data.augment import Crop
from fl_experiments.data.dataset import Spec
from fl_experiments.errors import InputError
from fl_experiments.records import checkpoints
from fl_experiments.records.outcome import MODEL, read_result
from fl_experiments.records.storage import require_known_format
from fl_experiments.rounds.method import has_global_model


@dataclass(frozen=True)
class Description:
    """All that is needed to build a run's model again, without its data."""

    folder: Path
    config: Config
    spec: Spec
    crop: Crop | None
    global_model: bool | None
    """Whether the run has a global model. Earlier releases did not record it."""

    @classmethod
    def read(cls, folder: Path) -> "Description":
        """The description of the run in this folder."""
        try:
            saved = json.loads((folder / "config.json").read_bytes())
            require_known_format(saved["format"], folder)
            config = upgrade(saved)["config"]
            spec = Spec(**_tuples(saved["spec"]))
            crop = Crop(**_tuples(saved["crop"])) if saved["crop"] else None
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise InputError(f"{folder} has no readable config.json of a run. Name a run's folder.") from error
        return cls(folder, config, spec, crop, saved.get("global_model"))

    def has_global_model(self, layout: Layout, trust: Sequence[str], code_folders: Sequence[Path]) -> bool:
        """Whether the run trained a whole global model. If it does not say, its algorithm is asked."""
        if self.global_model is not None:
            return self.global_model
        algo = self.config["algo"]
        is_built_in = all(target in schemas.BY_TARGET for target in targets_in(algo))
        if not is_built_in and not self._has_personal_models():
            return True  # so the user's algorithm is not needed
        require_trusted(algo, trust, code_folders, self.folder)
        return trains_global_model(self.config, layout)

    def _has_personal_models(self) -> bool:
        metrics = read_result(self.folder).get("metrics", {})
        return (self.folder / checkpoints.CLIENT_NAMES).exists() or any("/personal/" in name for name in metrics)


def trains_global_model(config: Config, layout: Layout) -> bool:
    """Whether the config's algorithm trains a whole global model."""
    return has_global_model(make(config["algo"], "algo"), layout)


def no_global_model(folder: Path, fix: str) -> InputError:
    """The error for any use of the global model of a run that has none."""
    return InputError(
        f"The run in {folder} has no global model, since its clients keep some or all layers to themselves. {fix}"
    )


def require_trained_source(config: Config, layout: Layout) -> None:
    """Refuse an `init_from` that names a run without a global model, or one of its checkpoints."""
    path = Path(config["init_from"]).expanduser()
    folder = path.parent.parent if path.parent.name == "checkpoints" else path
    try:
        source = Description.read(folder)
    except InputError:
        return  # these are plain weights
    trust = [*config["trust"], *targets_in(config["algo"])]
    if not source.has_global_model(layout, trust, own_folders(None)):
        raise no_global_model(
            folder,
            f"Save a client's with torch.save(fl_experiments.load_model({str(folder)!r}, client=NAME).state_dict(), "
            f"'client.pt'), and set init_from=client.pt. Or set init_from={folder / MODEL} to take only the shared "
            "layers, if there are any, and leave the others untrained.",
        )


def _tuples(fields: dict[str, Any]) -> dict[str, Any]:
    return {name: tuple(value) if isinstance(value, list) else value for name, value in fields.items()}
