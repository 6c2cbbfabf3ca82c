# The plain rule on separable 2-D points: all of them, as they are and in their order.
# Add `--animate true` to watch the line move.
data:
  source: blobs
  standardize: false
  test_fraction: 0
  validation_fraction: 0
model:
  kind: perceptron
  lr: 0.01
  margin: null
  keep: last
  patience: null
  shuffle: false
trainer:
  max_epochs: 200
