"""The `torch` back end: the readable statement of each kernel, for any device.

It reads lengths on the host and loops over rows, so it cannot be recorded, and torch's matmuls
round differently at different batch sizes, so it is exempt from the same-answer promise.
"""
