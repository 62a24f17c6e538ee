# @package _global_
# Global and personal methods on Fashion-MNIST at two levels of skew. Each has the same rates to choose from.
defaults:
  - override /data: fashion_mnist
  - override /partition: dirichlet
rounds: 15
clients_per_round: 20
partition: {clients: 50, min_rows: 40}
model: {hidden: [32]}
local: {steps: 20, batch_size: 25}
algo: {head_epochs: 1, finetune_epochs: 1}  # FedRep's and FedBABU's; their defaults of 10 would dwarf the others' work
eval: {every: 15, finetune_steps: 20}
report: {personal_apart: true}
hydra:
  mode: MULTIRUN
  sweeper:
    params:
      algo: "fedavg,fedprox,scaffold,feddyn,fedacg,fedexp,fedsam,moon,fedlc,fedntd,dga,qffl,\
        local,fedper,fedrep,fedbabu,lg_fedavg,fedrod,ditto,apfl,pfedme,per_fedavg,fedproto,ifca"
      partition.alpha: 0.1,1
      optimizer.lr: 0.03,0.1,0.3
      seed: 0,1,2
