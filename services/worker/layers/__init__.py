"""The layers that models are made of. Each names its own tensors and calls the kernels."""
