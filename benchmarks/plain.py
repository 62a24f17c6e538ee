"""The baseline: FedAvg or FedProx as one would write it by hand, with one reused model and torch's optimizer."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Client = tuple[Tensor, ...]
"""The model's inputs, and then the labels."""


@torch.no_grad()
def accuracy_of(model: nn.Module, *columns: Tensor) -> float:
    model.eval()
    batches = zip(*(column.split(256) for column in columns), strict=True)
    return float(torch.cat([model(*inputs).argmax(1) == y for *inputs, y in batches]).float().mean())


class PlainLoop:
    def __init__(
        self,
        model: nn.Module,
        clients: Sequence[Client],
        rate: float,
        momentum: float | None,
        epochs: int,
        batch: int,
        mu: float,
    ) -> None:
        """Without a `momentum`, the optimizer is AdamW."""
        self.model, self.clients, self.epochs, self.batch, self.mu = model, clients, epochs, batch, mu
        trained = [tensor for tensor in model.parameters() if tensor.requires_grad]
        self.optimizer = (
            torch.optim.AdamW(trained, rate) if momentum is None else torch.optim.SGD(trained, rate, momentum)
        )
        self.live = {
            name: tensor.detach()
            for name, tensor in model.state_dict(keep_vars=True).items()
            if tensor.requires_grad or not isinstance(tensor, nn.Parameter)
        }
        self.state = {name: tensor.clone() for name, tensor in self.live.items()}

    def load(self) -> None:
        for name, tensor in self.live.items():
            tensor.copy_(self.state[name])

    def loss(self, *columns: Tensor) -> Tensor:
        return F.cross_entropy(self.model(*columns[:-1]), columns[-1])

    def round(self, cohort: np.ndarray) -> None:
        total = {name: torch.zeros_like(tensor) for name, tensor in self.state.items() if tensor.is_floating_point()}
        rows = sum(len(self.clients[client][0]) for client in cohort)
        parameters = dict(self.model.train().named_parameters())
        for client in cohort:
            x, *others = self.clients[client]
            self.load()
            self.optimizer.state.clear()
            for _ in range(self.epochs):
                for batch in torch.randperm(len(x), device=x.device).split(self.batch):
                    self.optimizer.zero_grad()
                    self.loss(x[batch], *(column[batch] for column in others)).backward()
                    if self.mu:  # on the gradient, which is cheaper than through the loss
                        for name, parameter in parameters.items():
                            parameter.grad.add_(parameter.detach() - self.state[name], alpha=self.mu)
                    self.optimizer.step()
            for name, tensor in self.live.items():
                if name in total:
                    total[name].add_(tensor, alpha=len(x) / rows)
        self.state |= total

    def accuracy(self, *columns: Tensor) -> float:
        self.load()
        return accuracy_of(self.model, *columns)


class PlainLanguageLoop(PlainLoop):
    """Clients hold padded tokens and their lengths."""

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        tokens = x[:, : int(y.max())].T
        logits, _ = self.model(tokens[:-1])
        return F.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten(), ignore_index=0)

    @torch.no_grad()
    def accuracy(self, x: Tensor, y: Tensor) -> float:
        self.load()
        right = self.model.eval()(x.T[:-1])[0].argmax(2) == x.T[1:]
        return float(right[x.T[1:] != 0].float().mean())
