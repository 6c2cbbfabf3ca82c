"""The Triton back end for CUDA."""
