# Semi-supervised: a student learns unlabelled rows from the more confident of two teachers (Cho et al., 2023).
# name: FedLabels
# symbols: {temperature: T, threshold: τ}
# code: fl_experiments.algorithms.few_labels.fedlabels.FedLabels
defaults: [fedlabels_schema]
temperature: 1.0  # [above 0] divides the logits of the teachers, and of the student in the KL term
threshold: 0.8  # [from 0 to 1] a row is kept if the winning teacher's largest probability exceeds this
burn_in: 20  # [at least 0] the first round with a student; before it, this is FedAvg on the labelled rows
student_steps: 2  # [at least 1] the student's steps in a round
student_batch_size: 32  # [at least 1] its batch size
student_lr: null  # [float; above 0] its learning rate; null: the clients' scheduled rate
label_weight: 1.0  # [at least 0] a, the weight of the cross entropy with the pseudo-label
kl_weight: 0.05  # [at least 0] b, the weight of the KL term
anchor_weight: 10.0  # [at least 0] c, the weight of the student's distance from the global model: the sum over tensors of mean((w_U − w)²)
confidence: variance  # [variance | entropy] a teacher's confidence: the variance of its probabilities, or 1 / (their entropy + 1e-5)
kl_target: local  # [local | loser] the KL term's target: the local teacher, or the less confident one
server_rule: sum  # [sum | half] the server adds the sum of the supervised and the unsupervised change, or half of it
weigh_by_kept: true  # weigh students by the rows that they kept; false: as the supervised updates
strong_view: true  # false: the student learns the pseudo-label on the weak view
pad: null  # [int; at least 0] pixels by which the weak view shifts an image; null: a fourteenth of its side
mirror: true  # whether the weak view flips images, where that keeps their label (never digits)
noise: 0.1  # [at least 0] standard deviation of the weak view's noise on vectors
magnitude: 0.5  # [from 0 to 1] the strong view's strength; on vectors, half of it is the share of features masked
