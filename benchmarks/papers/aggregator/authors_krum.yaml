_target_: robust_mnist.authors_krum
