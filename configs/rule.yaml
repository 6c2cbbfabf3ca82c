# The perceptron rule with a margin and averaged weights: a linear baseline that needs no tuning.
data:
  source: digits
model:
  kind: perceptron
  margin: auto
  multiclass: joint
  keep: average
  patience: auto
trainer:
  max_epochs: 100
