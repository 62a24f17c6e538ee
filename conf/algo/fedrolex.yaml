# Clients train narrower slices of one model, which move by one unit in every round (Alam et al., 2022).
# name: FedRolex
# code: fl_experiments.algorithms.different_models.fedrolex.FedRolex
defaults: [fedrolex_schema]
widths: [1.0, 0.5, 0.25, 0.125, 0.0625]  # [above 0 and at most 1; resource] the shares of each hidden layer's units that clients have, in turn
scaler: true  # in training, divide a narrow layer's outputs by its width
mask_classes: false  # set the logits of classes that a client lacks to 0, and leave their rows of the head out of the mean
redraw: false  # each client draws one of the widths anew in every round, as in the paper's dynamic setting
