"""The `triton` back end, for NVIDIA and AMD GPUs.

Rules for its kernels:
- Whatever varies with the batch is named in `do_not_specialize`, or it would cause a recompile.
  That includes index columns, which are slices of one upload and so vary in alignment.
- An index is widened to 64 bits before it is multiplied by a stride.
- Matrix products and rounding go through `common.py`, which corrects the interpreter's.
- Two more of its limits: `constexpr` cannot have an alias, and a scalar comparison cannot be
  combined with a block's mask.
"""
