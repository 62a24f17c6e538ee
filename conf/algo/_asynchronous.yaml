# Keys of both asynchronous algorithms.
staleness: polynomial  # [polynomial | hinge | constant] the weight of an upload that is τ server steps old
exponent: 0.5  # [at least 0] the polynomial weight is (1 + τ) ^ −exponent
hinge_after: 6  # [at least 0] the hinge weight is 1 up to this τ
hinge_slope: 10.0  # [at least 0] and beyond it 1 / (1 + hinge_slope · (τ − hinge_after))
client: null  # [any; method] another algorithm that trains the clients, as in +algo@algo.client=fedsam
