"""Tools for the GPU path: compiling it without a GPU, and qualifying a machine that has one."""
