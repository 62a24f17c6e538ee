from dataclasses import dataclass

from fl_experiments.algorithms import InputError, Layout, Local


@dataclass(frozen=True)
class LgFedAvg(Local):
    """The first layers stay with their client, and only the last ones are averaged (Liang et al., 2020)."""

    shared_layers: int

    def kept_by_clients(self, layout: Layout) -> set[str]:
        layers = layout.trainable_layers
        if self.shared_layers >= len(layers):
            raise InputError(
                f"algo.shared_layers={self.shared_layers} leaves none of the model's {len(layers)} trainable layers "
                "to the clients. Lower it, or use a deeper model or algo=fedavg."
            )
        return super().kept_by_clients(layout) - layout.within(layers[-self.shared_layers :])
