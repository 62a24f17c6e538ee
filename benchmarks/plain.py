"""The baseline: FedAvg or FedProx as one would write it by hand, with one reused model and torch.optim.SGD."""

from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn

Client = tuple[Tensor, Tensor]


@torch.no_grad()
def accuracy_of(model: nn.Module, x: Tensor, y: Tensor) -> float:
    model.eval()
    return float((torch.cat([model(batch).argmax(1) for batch in x.split(256)]) == y).float().mean())


class PlainLoop:
    def __init__(
        self,
        model: nn.Module,
        clients: Sequence[Client],
        rate: float,
        momentum: float,
        epochs: int,
        batch: int,
        mu: float,
    ) -> None:
        self.model, self.clients, self.epochs, self.batch, self.mu = model, clients, epochs, batch, mu
        self.optimizer = torch.optim.SGD(model.parameters(), lr=rate, momentum=momentum)
        self.state = {name: tensor.clone() for name, tensor in model.state_dict().items()}

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        return F.cross_entropy(self.model(x), y)

    def round(self, cohort: np.ndarray) -> None:
        total = {name: torch.zeros_like(tensor) for name, tensor in self.state.items() if tensor.is_floating_point()}
        rows = sum(len(self.clients[client][0]) for client in cohort)
        parameters = dict(self.model.train().named_parameters())
        for client in cohort:
            x, y = self.clients[client]
            self.model.load_state_dict(self.state)
            self.optimizer.state.clear()
            for _ in range(self.epochs):
                for batch in torch.randperm(len(x), device=x.device).split(self.batch):
                    self.optimizer.zero_grad()
                    self.loss(x[batch], y[batch]).backward()
                    if self.mu:  # on the gradient, which is cheaper than through the loss
                        for name, parameter in parameters.items():
                            parameter.grad.add_(parameter.detach() - self.state[name], alpha=self.mu)
                    self.optimizer.step()
            for name, tensor in self.model.state_dict().items():
                if name in total:
                    total[name].add_(tensor, alpha=len(x) / rows)
        self.state |= total

    def accuracy(self, x: Tensor, y: Tensor) -> float:
        self.model.load_state_dict(self.state)
        return accuracy_of(self.model, x, y)


class PlainLanguageLoop(PlainLoop):
    """Clients hold padded tokens and their lengths."""

    def loss(self, x: Tensor, y: Tensor) -> Tensor:
        tokens = x[:, : int(y.max())].T
        logits, _ = self.model(tokens[:-1])
        return F.cross_entropy(logits.flatten(0, 1), tokens[1:].flatten(), ignore_index=0)

    @torch.no_grad()
    def accuracy(self, x: Tensor, y: Tensor) -> float:
        self.model.load_state_dict(self.state)
        right = self.model.eval()(x.T[:-1])[0].argmax(2) == x.T[1:]
        return float(right[x.T[1:] != 0].float().mean())
