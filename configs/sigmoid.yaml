# Sigmoid units, trained by SGD on the squared error. The rate and batch size follow the data.
data:
  source: digits
  validation_fraction: 0  # Training holds out rows of its own, which choose the epochs.
model:
  kind: sigmoid
