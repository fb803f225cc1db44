# A healthy LSTM classifier: orthogonal recurrent weights, and a forget gate that starts open.
model:
  layers:
    - Embedding: 64
    - LSTM: 128
    - LastStep
    - Linear: 5
init:
  - xavier
  - {match: "*.weight_hh_*", scheme: orthogonal}
  - {scheme: forget_bias, value: 1}
input: {shape: [40], tokens: 1000}
loss: cross_entropy
