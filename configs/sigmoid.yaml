# Sigmoid units, trained by SGD on the squared error. The rate and batch size follow the data.
data:
  source: digits
model:
  kind: sigmoid
  schedule: one_cycle
trainer:
  max_epochs: 20
