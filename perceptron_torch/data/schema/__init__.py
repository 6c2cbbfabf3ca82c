"""From cells to features: decided once in training, saved, and applied to every later file."""
