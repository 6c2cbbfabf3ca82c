"""The CPU back end, compiled by Numba."""

import os

import torch

# OpenMP's threads do not survive a fork, and a child that calls on them waits for ever. So once
# this process trains, its forked children run torch on one thread, as a DataLoader's workers do.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: torch.set_num_threads(1))
