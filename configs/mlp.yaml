# One hidden layer of ReLUs, trained by SGD on the squared error.
data:
  source: digits
  validation_fraction: 0  # Training holds out rows of its own, which choose the epochs.
model:
  kind: mlp
  hidden_sizes: [128]
  activation: relu
