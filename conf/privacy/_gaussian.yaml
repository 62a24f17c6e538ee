# Keys of all forms of privacy.
clip: 1.0  # the largest norm of all of a client's uploads together, or under privacy=example of a row's gradient
noise: null  # the standard deviation in units of clip; null: calibrated to epsilon, or else 1
epsilon: null  # the ε to reach in the last round, instead of noise
delta: 1.0e-5  # the δ at which ε is reported; from 100,000 clients or rows on, this default is lowered below one over their number
accountant: rdp  # rdp, or the tighter and slower pld
seeded: true  # on public data, whether the noise follows the seed; other data always gets a secret key
