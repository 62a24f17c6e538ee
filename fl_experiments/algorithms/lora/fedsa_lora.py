from dataclasses import dataclass

from fl_experiments.algorithms import InputError, Layout, Local

SHARED_FACTORS = {"lora_A", "lora_embedding_A"}


@dataclass(frozen=True)
class FedSaLora(Local):
    """Both of LoRA's factors train, but only A is shared. B and the head stay with their client (Guo et al., 2025)."""

    def kept_by_clients(self, layout: Layout) -> set[str]:
        shared = {name for name in layout.weights.names if SHARED_FACTORS & set(name.split("."))}
        if not shared:
            raise InputError("FedSA-LoRA needs a trainable lora_A to share. Use an hf model, and set model.lora.rank.")
        return super().kept_by_clients(layout) - shared
