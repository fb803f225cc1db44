# A healthy convolutional network.
model:
  layers:
    - repeat: 3
      layers:
        - Conv2d: {out_channels: 32, kernel_size: 3, padding: 1, bias: false}
        - BatchNorm2d
        - ReLU
        - MaxPool2d: 2
    - AdaptiveAvgPool2d: 1
    - Flatten
    - Linear: 10
init:
  - he
  - {match: "14.weight", scheme: lecun, gain: 0.5}
input: {shape: [3, 32, 32]}
loss: cross_entropy
