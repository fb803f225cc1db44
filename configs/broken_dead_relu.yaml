# A negative bias turns the ReLUs off, and a unit that is off gets no gradient.
model:
  layers:
    - Flatten
    - repeat: 3
      layers: [{Linear: 256}, ReLU]
    - Linear: 10
init:
  - he
  - {match: "*.bias", scheme: constant, value: -3}
input: {shape: [1, 28, 28]}
loss: cross_entropy
