# @package _global_
# FedBuff against FedAvg by simulated time, on 100 clients of digits with heavy-tailed speeds. Each has 20 at work.
defaults:
  - override /partition: dirichlet
  - override /system: lognormal
rounds: 200
clients_per_round: 20
partition: {clients: 100}
algo: {buffer: 10}  # FedBuff's
select: {target: 0.9}
eval: {every: 2}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: fedavg,fedbuff
      optimizer.lr: 0.1,0.3,1,3
      seed: 0,1,2
