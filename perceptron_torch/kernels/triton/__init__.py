"""`backend="triton"`: kernels for NVIDIA GPUs, which are used only when asked for."""
