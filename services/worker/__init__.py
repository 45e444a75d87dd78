"""The worker: weights, layers, kernels and sampling, for one rank."""
