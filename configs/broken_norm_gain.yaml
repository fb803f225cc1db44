# A zero gain on the main path, before a ReLU, never recovers. At the end of a branch it would be fine.
model:
  layers:
    - Flatten
    - repeat: 3
      layers: [{Linear: 256}, BatchNorm1d, ReLU]
    - Linear: 10
init:
  - he
  - {match: "5.weight", scheme: zeros}
input: {shape: [1, 28, 28]}
loss: cross_entropy
