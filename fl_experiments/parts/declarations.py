"""An algorithm's declared uploads, and the checks that what its clients send agrees with them."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.algorithms.uploads import BUFFERS, UPDATE, SentPart, Upload
from fl_experiments.core.requests import Trained
from fl_experiments.core.updates import DenseUpdates, Updates
from fl_experiments.errors import InputError
from fl_experiments.parts.privacy.gaussian import CentralPrivacy
from fl_experiments.parts.robustness.reducers import Reducer


class Declarations:
    """`uploads` has every upload by name: the update, the algorithm's own, and the buffers if they are sent."""

    def __init__(
        self,
        own: Sequence[Upload],
        weights: SentPart,
        buffers: SentPart,
        sends_buffers: bool,
        models: int | None,
    ) -> None:
        """With several `models`, the update has a slot for each."""
        self.weights, self.buffers = weights, buffers
        self.uploads = {UPDATE: Upload(UPDATE, slots=models)} | {upload.name: upload for upload in own}
        if sends_buffers and buffers.sizes:  # exact, since compression could make a running variance negative
            self.uploads[BUFFERS] = Upload(BUFFERS, (sum(buffers.sizes),), models, exact=True)

    def check(self, trained: Trained, privacy: CentralPrivacy | None, reducer: Reducer) -> None:
        """Refuse a block's result if it does something that the algorithm has not declared and the settings forbid."""
        for name, values in trained.uploads.items():
            if name not in self.uploads:
                raise InputError(
                    f"The algorithm sends the upload '{name}', but does not declare it. "
                    f"Let its declared_uploads(context) return [{self._declaration(name, values)}]."
                )
            upload = self.uploads[name]
            slots = (upload.slots,) if upload.slots and name != UPDATE else ()
            shape = (len(trained.steps), *slots, *upload.shape_of(len(self.weights.kept)))
            if values.shape != shape:
                raise InputError(
                    f"The upload '{name}' has the shape {list(values.shape)}, but is declared as {list(shape)}."
                )
        if privacy and (trained.log_weights or trained.late is not None):
            raise InputError(
                "This algorithm weighs or delays its clients' uploads, which voids privacy. Use privacy=none."
            )
        if privacy and not privacy.central and trained.dropped is not None:
            raise InputError(
                "This algorithm drops clients, which gives their data away under local privacy. Use privacy=none."
            )
        if trained.log_weights and not reducer.weighted:
            raise InputError("This algorithm weighs its clients, which only the mean honours. Use aggregator=mean.")

    def _declaration(self, name: str, values: Tensor) -> str:
        """The code that declares an upload of these values."""
        shape = tuple(values.shape[1:])
        is_like_weights = shape == (len(self.weights.kept),)
        return f"Upload({name!r})" if is_like_weights else f"Upload({name!r}, shape={shape})"

    def sent_by(self, trained: Trained, update: Updates) -> Iterator[tuple[Upload, Updates, np.ndarray | None]]:
        """Each upload of a block that is not empty, with its flat values and, if it has slots, who sends which."""
        sent = {UPDATE: update}
        for name, values in trained.uploads.items():
            values = self.weights.of(values) if self.uploads[name].shape is None else values
            sent[name] = DenseUpdates(values.reshape(len(values), values[0].numel()).to(trained.steps))
        if BUFFERS in self.uploads:
            sent[BUFFERS] = DenseUpdates(self.buffers.of(trained.buffers))
        for name, flat in sent.items():
            if sum((upload := self.uploads[name]).sizes(self.weights)):
                yield upload, flat, self._senders(upload, trained)

    def _senders(self, upload: Upload, trained: Trained) -> np.ndarray | None:
        if not upload.slots:
            return None
        if upload.name in (UPDATE, BUFFERS) and trained.model_index is not None:
            return F.one_hot(trained.model_index, upload.slots).bool().cpu().numpy()
        senders = trained.senders.get(upload.name)
        if senders is None or senders.shape != (len(trained.steps), upload.slots):
            raise InputError(f"The upload '{upload.name}' has slots. Say in Trained.senders which clients send which.")
        return senders.bool().cpu().numpy()
