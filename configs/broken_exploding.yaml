# Weights from N(0, 1): the signal grows about 11x at every layer.
model:
  layers:
    - Flatten
    - repeat: 8
      layers: [{Linear: 256}, ReLU]
    - Linear: 10
init: {scheme: normal, std: 1}
input: {shape: [1, 28, 28]}
loss: cross_entropy
