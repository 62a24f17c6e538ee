# Only LoRA's A is shared; B and the head stay with their client (Guo et al., 2025).
# name: FedSA-LoRA
# code: fl_experiments.algorithms.lora.fedsa_lora.FedSaLora
defaults: [fedsa_lora_schema]
