"""Files and built-in sets to tensors. `dataset.load_dataset` is the way in for training."""
