"""Triton kernels. They need an NVIDIA card of the Ampere generation or later, or Triton's interpreter."""
