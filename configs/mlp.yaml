# A healthy ReLU network: He weights keep the signal's size from layer to layer.
model:
  layers:
    - Flatten
    - repeat: 4
      layers: [{Linear: 256}, ReLU]
    - Linear: 10
init: he
input: {shape: [1, 28, 28]}
loss: cross_entropy
