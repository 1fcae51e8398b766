"""Triton kernels. They need an NVIDIA card of the Ampere generation or later, or Triton's interpreter."""

import os

os.environ.setdefault("TRITON_DEFAULT_FP_FUSION", "1")  # fused multiply-adds, which Triton 3.10 turns off unless asked
