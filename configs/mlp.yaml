# One hidden layer of ReLUs, trained by SGD on the squared error.
data:
  source: digits
model:
  kind: mlp
  hidden_sizes: [128]
  activation: relu
  schedule: one_cycle
trainer:
  max_epochs: 12
