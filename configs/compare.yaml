# The step rule against gradient training, on the same splits.
data:
  source: digits
seeds: [0, 1, 2]
devices: [auto]
contenders:
  - name: plain rule
    model: {kind: perceptron, margin: null, keep: last}
  - name: averaged rule
    model: {kind: perceptron}
  - name: pocket
    model: {kind: perceptron, margin: null, keep: best}
  - name: minimum distance
    model: {kind: class_means}
  - name: sigmoid SGD
    model: {kind: sigmoid}
  - name: MLP
    model: {kind: mlp, hidden_sizes: [128], activation: relu}
