# Tiny weights: the signal shrinks about 9x at every layer.
model:
  layers:
    - Flatten
    - repeat: 8
      layers: [{Linear: 256}, ReLU]
    - Linear: 10
init: {scheme: normal, std: 0.01}
input: {shape: [1, 28, 28]}
loss: cross_entropy
