# Keys of all forms of privacy. Noise is in units of the clip, so tuning the clip does not change the budget.
clip: 1.0  # [above 0; tuned] the largest norm of all of a client's uploads together, or under privacy=example of a row's gradient
noise: null  # [float; at least 0] the standard deviation in units of clip; null: calibrated to epsilon, or else 1
epsilon: null  # [float; above 0] the ε to reach in the last round, instead of noise
delta: 1.0e-5  # [above 0 and below 1] the δ at which ε is reported; from 100,000 clients or rows on, this default is lowered below one over their number
accountant: rdp  # [rdp | pld] rdp, or the tighter and slower pld
seeded: true  # on public data, whether the noise follows the seed; other data always gets a secret key
