"""The loss of FedLabels' student on unlabelled rows."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from fl_experiments.algorithms import Loss, Pass, Views

KEPT = "fedlabels/kept"


@dataclass(frozen=True)
class StudentLoss:
    """Cross entropy with the more confident teacher's label, and a KL term where both teachers agree."""

    views: Views
    confidence: str
    kl_target: str
    strong_view: bool

    def __call__(self, step: Pass) -> Loss:
        temperature = step.number("temperature")[:, None]
        weak = self.views.weak(step)
        p_global, p_local = ((step.teacher(name, weak) / temperature).softmax(1) for name in ("global", "local"))
        global_confidence = self._confidence(p_global)
        local_confidence = self._confidence(p_local)
        local_wins = local_confidence > global_confidence
        largest, label = torch.where(local_wins[:, None], p_local, p_global).max(1)
        kept = (largest > step.number("threshold")).to(largest.dtype)
        agreed = kept * (p_global.argmax(1) == p_local.argmax(1))
        lower = torch.minimum(local_confidence, global_confidence)
        higher = torch.maximum(local_confidence, global_confidence)
        ratio = lower / higher.clamp(min=1e-30)

        on_weak = step.forward(weak)
        on_strong = step.forward(self.views.strong(step, weak)) if self.strong_view else on_weak
        target = p_local
        if self.kl_target == "loser":
            target = torch.where(local_wins[:, None], p_global, p_local)
        divergence = F.kl_div((on_weak / temperature).log_softmax(1), target, reduction="none").sum(1)
        # The step divides by the number kept, but the KL term is a mean over those on which the teachers agree.
        rescale = step.client_total(kept) / step.client_total(agreed).clamp(min=1)
        total = step.number("label_weight") * kept * F.cross_entropy(on_strong, label, reduction="none")
        total = total + step.number("kl_weight") * agreed * rescale * ratio * divergence

        shares = {
            KEPT: (kept, torch.ones_like(kept)),
            "fedlabels/won_by_local": (kept * local_wins, kept),
            "fedlabels/won_by_global": (kept * ~local_wins, kept),
            "fedlabels/pseudo_label_accuracy": (kept * (label == step.batch["hidden_label"]), kept),
        }
        return Loss(total, kept, shares)

    def _confidence(self, p: Tensor) -> Tensor:
        if self.confidence == "variance":
            return p.var(1)
        return 1 / (torch.special.entr(p).sum(1) + 1e-5)
