"""The `native` back end: the C++ kernels of csrc/, called through ctypes."""
