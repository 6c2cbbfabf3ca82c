# No line separates XOR, but a hidden layer does. Compare `--model.kind perceptron`.
data:
  source: xor
model:
  kind: mlp
  hidden_sizes: [8]
  activation: sigmoid
  lr: 0.5
trainer:
  max_epochs: 300
