# Large weights push the sigmoids onto their flat ends.
model:
  layers:
    - Flatten
    - repeat: 4
      layers: [{Linear: 256}, Sigmoid]
    - Linear: 10
init: {scheme: normal, std: 1}
input: {shape: [1, 28, 28]}
loss: cross_entropy
