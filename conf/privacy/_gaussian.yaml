# Keys of all forms of privacy.
clip: 1.0  # the largest norm of all of a client's uploads together, or under privacy=example of a row's gradient
noise: null  # the standard deviation in units of clip; null: calibrated to epsilon, or else 1
epsilon: null  # the ε to reach in the last round, instead of noise
delta: 1.0e-5  # the δ at which ε is reported
accountant: rdp  # rdp, or the tighter and slower pld
seeded: true  # false draws from the system's entropy, and gives up exact resume
