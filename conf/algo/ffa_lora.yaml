# LoRA's A stays at its random start; only B and the head train and are sent (Sun et al., 2024).
# name: FFA-LoRA
# code: fl_experiments.algorithms.lora.ffa_lora.FfaLora
defaults: [ffa_lora_schema]
