# After FedAvg, the head is retrained on features drawn from each class's Gaussian (Luo et al., 2021).
# name: CCVR
# symbols: {lr: calibration rate, epochs: calibration epochs}
# code: fl_experiments.algorithms.global_model.ccvr.Ccvr
defaults: [ccvr_schema]
samples: 200  # [from 1 to 100000] how many features are drawn for each class
epochs: 10  # [at least 1] passes of SGD over the drawn features
lr: 0.01  # [at least 0] the learning rate of that SGD; 0 is FedAvg
batch_size: 32  # [at least 1] its batch size
every: null  # [int; at least 1] also calibrate every this many rounds; null: only after the last
