# A healthy pre-norm Transformer, initialized as GPT-2 is.
model:
  layers:
    - Embedding: 128
    - PositionalEmbedding
    - repeat: 6
      layers:
        - residual: [LayerNorm, {MultiheadAttention: 4}]
        - residual: [LayerNorm, {Linear: 512}, GELU, {Linear: 128}]
    - LayerNorm
    - Linear: 1000
init:
  - {scheme: normal, std: 0.02}
  - {scheme: residual, std: 0.02}
input: {shape: [32], tokens: 1000}
loss: cross_entropy
