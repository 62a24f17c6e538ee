# Keys of both asynchronous algorithms.
staleness: polynomial  # the weight of an upload that is τ server steps old: polynomial, hinge or constant
exponent: 0.5  # the polynomial weight is (1 + τ) ^ −exponent
hinge_after: 6  # the hinge weight is 1 up to this τ
hinge_slope: 10.0  # and beyond it 1 / (1 + hinge_slope · (τ − hinge_after))
client: null  # another algorithm that trains the clients, as in +algo@algo.client=fedsam
