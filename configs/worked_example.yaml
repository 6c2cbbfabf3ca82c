# The tutorial's update by hand: w = (1, 1) and b = 1 meet the row (2, 3), whose target is -1.
data:
  source: worked_example
  standardize: false
  test_fraction: 0
  validation_fraction: 0
model:
  kind: perceptron
  initial_weights: [1, 1, 1]
  lr: 0.01
  margin: null
  keep: last
  shuffle: false
trainer:
  max_epochs: 1
trace: true
