# The perceptron rule with a margin and averaged weights: a linear baseline that needs no tuning.
data:
  source: digits
model:
  kind: perceptron
trainer:
  max_epochs: 100
