# The pairs of classes that Flower's code draws from its default seed, 42.
_target_: niid_bench.GivenPairs
clients: 10
second: [7, 6, 4, 4, 8, 0, 2, 0, 5, 7]
