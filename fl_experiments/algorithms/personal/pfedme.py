from dataclasses import dataclass, replace

from torch import Tensor

from fl_experiments.algorithms import Clients, FedAvg, Model, Objective, ServerState, Step, Trained, Traits


@dataclass(frozen=True)
class PFedMe(FedAvg):
    """On each batch, a personal model is fitted near the local one, which then moves to it (Dinh et al., NeurIPS 2020).

    Both start each round at the global model. The local one is sent. The paper's β is `server_optimizer.lr`.
    """

    lam: float
    personal_steps: int
    personal_lr: float
    personal_decay: float
    traits = Traits(personal=True)

    def train(self, clients: Clients, server: ServerState) -> Trained:
        numbers = {"lam": self.lam, "rate": self.personal_lr, "decay": self.personal_decay}
        objective = Objective(numbers=numbers, variables={"personal": server.weights[None]})
        trained = clients.fit(server.weights, objective=objective, gradient=EnvelopeGradient(self.personal_steps))
        return replace(trained, memory={"weights": trained.variables["personal"], "buffers": trained.buffers})

    def personal(self, clients: Clients, server: ServerState) -> Model:
        return Model(clients.recall("weights", server.weights), clients.recall("buffers", server.buffers))


@dataclass(frozen=True)
class EnvelopeGradient:
    """The gradient of the loss's Moreau envelope, whose minimiser is approached in `steps` steps on one batch."""

    steps: int

    def __call__(self, step: Step) -> Tensor:
        personal = step.tensor("personal")
        lam = step.number("lam")
        for _ in range(self.steps):
            gradient = step.gradient(personal)  # a new tensor, so the other terms can be added in place
            gradient.addcmul_(lam, personal - step.weights).addcmul_(step.number("decay"), personal)
            personal.addcmul_(step.number("rate"), gradient, value=-1)
        step.assign("personal", personal)
        return lam * (step.weights - personal)
