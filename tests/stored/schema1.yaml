model:
  layers:
    - Flatten
    - repeat: 2
      layers: [{Linear: 64}, ReLU]
    - residual: [LayerNorm, {Linear: 128}, GELU, {Linear: 64}]
    - Linear: {out_features: 10, bias: false}
init:
  - he
  - {match: "5.branch.3.weight", scheme: normal, std: 4e-3}
  - {match: [6.weight], scheme: lecun, gain: 0.5}
input: {shape: [1, 8, 8]}
batch: 48
seed: 3
loss: cross_entropy
optimizer: {name: sgd, lr: 0.01}
thresholds: {activation_jump: 10, gradient_flow: 100, initial_loss: 5}
ignore:
  - {rule: zero-gradient, layers: "aux_head.*", reason: unused in stage one}
