# The perceptron rule with its defaults: a linear baseline that needs no tuning.
data:
  source: digits
  validation_fraction: 0  # Training holds out rows of its own, which choose the epochs.
model:
  kind: perceptron
