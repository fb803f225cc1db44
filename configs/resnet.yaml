# A healthy residual network. Each branch's last norm starts at zero, so each block starts as the identity.
model:
  layers:
    - &conv {Conv2d: {out_channels: 32, kernel_size: 3, padding: 1, bias: false}}
    - BatchNorm2d
    - ReLU
    - repeat: 4
      layers:
        - residual: [*conv, BatchNorm2d, ReLU, *conv, BatchNorm2d]
        - ReLU
    - AdaptiveAvgPool2d: 1
    - Flatten
    - Linear: 10
init:
  - he
  - {match: "*.branch.4.weight", scheme: zeros}
input: {shape: [3, 16, 16]}
loss: cross_entropy
