from dataclasses import dataclass

from fl_experiments.algorithms import FedAvg, Server, ServerState, Traits, unit


@dataclass(frozen=True)
class FlTrust(FedAvg):
    """The server weighs each update by its cosine with an update on the server's own rows (Cao et al., NDSS 2021).

    Every update is also scaled to the length of the server's, so an attacker gains nothing by size. Buffers have no
    direction, and are averaged by the same trust.
    """

    traits = Traits(server_fraction=0.05)

    def run_round(self, server: Server) -> ServerState:
        state = server.state
        replies = server.exchange(server.select(), self.train, keep="each")
        if not replies:
            return state
        server_update = state.weights - server.as_client.fit(state).weights[0]
        directions = unit(replies["update"]).nan_to_num(0, 0, 0)  # an attacker may send infinities
        trust = (directions @ unit(server_update)).relu()
        server.record_metric("train/trust", trust.mean())

        trusted = trust > 0
        shares = trust[trusted] / trust.sum()
        buffers = state.buffers
        if trusted.any():
            buffers = shares.to(buffers) @ replies.models.buffers[trusted]
        return server.step(server_update.norm() * (shares @ directions[trusted]), buffers=buffers)
