from dataclasses import dataclass

from fl_experiments.algorithms import InputError, Layout, Local


@dataclass(frozen=True)
class FedPer(Local):
    """The last layers stay with their client (Arivazhagan et al., 2019)."""

    personal_layers: int

    def kept_by_clients(self, layout: Layout) -> set[str]:
        layers = layout.trainable_layers
        if self.personal_layers >= len(layers):
            raise InputError(
                f"algo.personal_layers={self.personal_layers} leaves none of the model's {len(layers)} trainable "
                "layers to share. Lower it, or use a deeper model or algo=local."
            )
        return layout.within(layers[len(layers) - self.personal_layers :])
