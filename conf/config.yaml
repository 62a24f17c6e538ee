# The root config. Each group's options are the files in the folder of its name.
# Square brackets declare a key's type, range and role in a sweep's table: see app/config/schemas/declarations.py.
# symbols: {algo: Method, aggregator: Aggregator, mixing: Mixing, compression: Compression, sampler: Sampler}
# symbols: {optimizer: Optimizer, server_optimizer: Server optimizer, scheduler: Schedule, model: Model, data: Data}
# symbols: {topology: Topology, attack: Attack}
# symbols: {privacy: Privacy, partition: Split, optimizer.lr: learning rate, server_optimizer.lr: server rate}
# symbols: {local.epochs: local epochs, local.batch_size: batch size}
# symbols: {faults.kind: Attack, data.holdout_clients: Left out, algo.client: Clients}
# symbols: {faults.fraction: faulty share, faults.fraction=0.0: No attack}
# symbols: {faults.kind=sign_flip: Sign flip, faults.kind=label_flip: Label flip, faults.kind=noise: Noise}
# symbols: {faults.kind=alie: ALIE, faults.kind=ipm: IPM, faults.kind=backdoor: Backdoor}
# symbols: {macro_f1: macro F1, auc: AUC, map: mAP, rmse: RMSE, mae: MAE, r2: R², balanced_accuracy: balanced accuracy}
# symbols: {naive_rmse: RMSE of the last value, naive_mae: MAE of the last value}
# symbols: {dice: Dice, image_dice: Dice per image, mean_iou: mIoU}
# symbols: {exact_match: exact match, rouge_l: ROUGE-L, entity_f1: entity F1, token_accuracy: token accuracy}
# symbols: {bytes: traffic, bytes/up: upload, bytes/down: download, privacy/epsilon: ε}
# symbols: {audit: Audit, audit/auc: loss attack AUC, audit/cosine/auc: cosine attack AUC, audit/fedmia/auc: FedMIA AUC}
# symbols: {audit/personal/auc: loss attack AUC on personal models, audit/finetuned/auc: loss attack AUC on fine-tuned models}
# symbols: {rounds_to_target: rounds to target, seconds_to_target: seconds to target}
defaults:
  - config_schema
  - _self_
  - optimizer: sgd  # [method; keys tuned] these three stand before algo, which may choose others
  - server_optimizer: sgd  # [method; keys tuned]
  - topology: none  # [method]
  - algo: fedavg  # [method; keys tuned]
  - model: mlp  # [resource] before data, which may choose another
  - data: digits  # [condition]
  - partition: auto  # [condition]
  - shift: none  # [condition]
  - task: auto  # [condition]
  - loss: auto  # [method; keys tuned]
  - scheduler: none
  - server_scheduler: none
  - optimizer@replay.optimizer: sgd
  - scheduler@replay.scheduler: none
  - sampler: uniform  # [method; keys tuned]
  - aggregator: mean  # [method; keys tuned]
  - mixing: none  # [method; keys tuned]
  - attack: by_kind  # [condition]
  - compression: none  # [method; keys tuned]
  - privacy: none  # [condition]
  - audit: none  # [condition]
  - system: none  # [condition]
  - engine: auto  # [method]
  - device: auto  # [method]
  - tracker: none
  - tuning: grid
  - experiment: null
  - override hydra/launcher: packed
  - override hydra/job_logging: none

trainer:  # [any; method; keys tuned]
  _target_: fl_experiments/trainer/federated

seed: 0  # [at least 0] decides the split, the initial weights, the cohorts and the batches
rounds: 100  # [at least 0; resource] rounds, or epochs when centralized; 0 evaluates and saves the initial model
clients_per_round: 10  # [int or null; at least 1; resource] drawn without replacement; null, or more than there are: all
weighting: null  # [examples | uniform | processed; method] null: examples, but uniform under central or local privacy or a robust aggregator
server_clip_norm: null  # [float; above 0] the largest norm of the pseudo-gradient
drop_non_finite: false  # drop and count an update that is not finite, instead of stopping the run
init_from: null  # [path; resource] start from the weights in a run folder, a checkpoint or a saved state dict
init_optimizer: false  # with init_from, also take the persistent optimizer's state; schedules start anew
resume: null  # [path] continue this run in its own folder, with its own config
trust: []  # [list of str] packages whose code a resumed run may use, beside this one and the working folder
allow_changed: []  # [list of str; code | data] code, data or both: go on with a run or sweep although these have changed since it began

client_models: null  # [any; resource] further architectures, which clients have in turn after model, as in +model@client_models.small=linear

local:
  epochs: null  # [int; at least 1] passes over a client's rows in a round; null: 1, unless steps is set
  steps: null  # [int; at least 1] batches in a round, instead of epochs
  max_samples: null  # [int; at least 1] stop after the batch that reaches so many examples, tokens or frames
  batch_size: 10  # [int or null; at least 1] a short last batch is kept; null: all of a client's rows
  micro_batch_size: null  # [int; at least 1] accumulate a batch's gradient over pieces of this size
  clip_norm: null  # [float; above 0] clip each client's gradient to this norm, after any proximal correction
  clip_value: null  # [float; above 0] then clip each of its elements to this size
  keep_optimizer: false  # a client's optimizer keeps its state, such as its momentum, from round to round

params:
  train: null  # [list of str] patterns of the tensors that train; null: all that the model does not freeze itself
  freeze: []  # [list of str] patterns of tensors that do not train
  lr_scale: []  # [list of _scale_item] multiples of the rate, as [{match:PATTERN,scale:0.1}]
  decay_scale: []  # [list of _scale_item] multiples of the weight decay, in the same form
  no_decay_types: []  # [list of str] layer types without weight decay, as [LayerNorm,BatchNorm*]
  decay_biases: true  # whether biases get weight decay

augment:
  pad: 0  # [at least 0] pad images by so many pixels in training, and crop at random
  crop: null  # [int; at least 1] crop to a square of this side: at random in training, at the centre in evaluation
  mirror: false  # flip half the images or clips in training
  randaugment: 0  # [from 0 to 20] so many of RandAugment's operations on each training image; 2 is usual
  magnitude: null  # [float; above 0 and at most 1] their largest strength; null: 0.5
  cutout: 0  # [at least 0] the side of a square that is blanked in each training image; 16 is usual for CIFAR-10
  mixup: 0.0  # [from 0 to 1000] blend each row with another of its batch, in shares from Beta(mixup, mixup); 0.2 to 1 is usual
  subtract_mean: false  # subtract the channel means of the training rows
  mean: []  # [list of float] or subtract these, as [0.5] for all channels or one number for each
  std: []  # [list of float; above 0] then divide by these, in the same form

bptt:
  mode: full  # [full | chunked | streaming] full, chunked (one update for a batch) or streaming (one for a chunk)
  length: null  # [int; at least 1] steps in a chunk

stragglers:  # [condition]
  fraction: 0.0  # [from 0 to 1] the share of each cohort that does a random part of its work
  keep: true  # whether their updates count

faults:  # [condition]
  fraction: 0.0  # [from 0 to 1] the share of all clients that are faulty
  clients: drawn  # [drawn | last] which they are: drawn by the seed, or the last ones in the data's order
  kind: sign_flip  # [sign_flip | label_flip | noise | alie | ipm | backdoor]
  scale: 1.0  # [at least 0] the factor on a faulty update, on alie's z or on the mean that ipm reverses; the noise's standard deviation
  z: null  # [float] alie stays so many standard deviations below the honest mean; null: by its paper's formula
  target: 0  # [at least 0] the number of the class that the backdoor leads to
  patch: 3  # [at least 1] the side of the backdoor's square in an image, or its number of features in a vector
  poisoned: 0.5  # [from 0 to 1] the share of a faulty client's training rows that carry the backdoor

replay:
  fraction: 0.0  # [from 0 to 0.9; method] the share of the training rows that the server holds, and trains on after each round
  epochs: null  # [int; at least 1] passes over them; null: 1, unless steps is set
  steps: null  # [int; at least 1] batches, instead of epochs
  max_samples: null  # [int; at least 1] stop after the batch that reaches so many samples
  batch_size: 32  # [int or null; at least 1] rows in a batch
  train: null  # [list of str] patterns of the tensors that replay trains; null: all

scheduled_sampling:
  initial: 0.0  # [from 0 to 1] the chance that lstm_lm is fed its own prediction, up to the round start
  final: 0.0  # [from 0 to 1] the chance from the round end on
  start: 1  # [at least 1] the last round at the initial chance
  end: 10  # [at least 2] the first round at the final chance

token_privacy:  # [condition]
  extraction: false  # record the share of a client's tokens that the embedding's update gives away
  leakage: false  # record the largest rise in the log-probability of a client's token
  rare_share: 0.5  # [from 0 to 1] the least frequent share of the vocabulary counts as rare
  max_extraction: null  # [float; from 0 to 1] leave a client out of the round above this extraction
  max_leakage: null  # [float; at least 0] leave a client out of the round above this leakage

gradients:
  statistics: false  # record the mean, magnitude, norm and variance of the clients' gradients
  per_layer: false  # record each tensor's gradient norm

eval:  # [condition]
  every: 1  # [at least 1] rounds between evaluations; the last round always has one
  batch_size: null  # [int; at least 1] null: 256 rows, or for sequences and masks as in training
  max_clients: 10000  # [at least 1] beyond so many clients, a fixed sample of them is scored
  finetune_steps: 0  # [at least 0; method] also score the global model after so many local steps on each client
  generate: false  # let a language model answer the held-out prompts, and record exact_match and rouge_l
  generate_every: null  # [int; at least 1] rounds between such evaluations, a multiple of every; null: every. The last round always has one
  max_new_tokens: null  # [int; at least 1] the most tokens of a generated answer, also in predict; null: data.max_length

select:
  metric: null  # [str; condition] what "best" means; null: validation accuracy, or map for multi-label data, dice for masks, entity_f1 for entities and rmse for series (personal, if there is one), else validation loss
  mode: null  # [max | min; condition] null: as the task declares for the metric
  patience: null  # [int; at least 1] stop after so many evaluations without a better score, and save the best model
  fall_back: false  # return to the best model after a worse validation
  target: null  # [float; condition] a sweep's summary counts the rounds to this score

checkpoint:
  every: null  # [int; at least 1] rounds between checkpoints; null: every 2 seconds, or rarely enough to take 2% of the time
  keep_all: false  # with every, keep each of them, not only the last two and the best
  share_frozen: true  # a sweep keeps a large frozen base once, in frozen_tensors/, and its jobs then write no pretrained/

client_state:
  memory_mb: 256  # [float; at least 0] megabytes of what clients keep between rounds that a run holds in memory; the rest lies on disk

report:
  rows: null  # [any] the swept keys that make the rows of a sweep's table; null: those that choose the method
  columns: null  # [any] the swept keys that make its columns; null: those that change the problem. Other swept keys are tuned
  baseline: null  # [any] the row that the others are compared with, as fedavg or {algo:fedprox,algo.mu:0.1}; null: the first
  personal_apart: false  # give personal models columns of their own, beside those of the global models
  round: last  # [any] the round that is scored and tuned on: last, best on validation data, or a number of last evaluations to average
  metrics: null  # [any] the metrics to show side by side, as [accuracy,macro_f1,bytes,rounds_to_target]; null: that of select.metric
  names: null  # [mapping] names to print for options, values, keys and metrics, as {fedprox:Ours,algo.mu:strength}
  percent: true  # write accuracy and other shares in percent; the CSV files always have fractions
  average: null  # [bool] add a column with each row's average over the others; null: only over clients that are left out

hydra:
  run:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}
  sweep:
    dir: outputs/${now:%Y-%m-%d_%H-%M-%S}_sweep
  job:
    name: fl_experiments
