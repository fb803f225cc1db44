# All zeros: every unit computes the same thing, and the loss is exactly chance.
model:
  layers:
    - Flatten
    - repeat: 3
      layers: [{Linear: 256}, ReLU]
    - Linear: 10
init: zeros
input: {shape: [1, 28, 28]}
loss: cross_entropy
