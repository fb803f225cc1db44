"""The healthy parts that several of the bugs are planted in."""

import math

import torch
import torch.nn as nn
import torch.nn.functional as F

VOCAB, SEQ, D, HEADS, DEPTH = 256, 16, 64, 4, 3


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(D, 3 * D, bias=False)
        self.proj = nn.Linear(D, D, bias=False)

    def forward(self, x):
        b, t, _ = x.shape
        q, k, v = self.qkv(x).view(b, t, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True)
        return self.proj(y.transpose(1, 2).reshape(b, t, D))


class Block(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.norm1 = norm(D)
        self.attn = Attention()
        self.norm2 = norm(D)
        self.up = nn.Linear(D, 4 * D, bias=False)
        self.down = nn.Linear(4 * D, D, bias=False)

    def forward(self, x):
        x = x + self.attn(self.norm1(x))
        return x + self.down(F.gelu(self.up(self.norm2(x))))


class LM(nn.Module):
    def __init__(self, norm=nn.LayerNorm):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, D)
        self.pos = nn.Embedding(SEQ, D)
        self.blocks = nn.Sequential(*(Block(norm) for _ in range(DEPTH)))
        self.norm = norm(D)
        self.head = nn.Linear(D, VOCAB, bias=False)

    def forward(self, ids):
        x = self.embed(ids) + self.pos(torch.arange(ids.shape[1], device=ids.device))
        return self.head(self.norm(self.blocks(x)))


def init_matrices(model):
    for name, m in model.named_modules():
        if isinstance(m, (nn.Linear, nn.Embedding)):
            writes_to_stream = name.endswith((".proj", ".down"))
            nn.init.normal_(m.weight, std=0.02 / math.sqrt(2 * DEPTH) if writes_to_stream else 0.02)


def make_layer(batch_first=True):
    return nn.TransformerEncoderLayer(D, 4, 4 * D, dropout=0.0, batch_first=batch_first, norm_first=True)


class Tagger(nn.Module):
    def __init__(self, encoder):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, D)
        angle = torch.arange(SEQ)[:, None] * 10000.0 ** (-torch.arange(0, D, 2) / D)
        self.register_buffer("pos", torch.cat([angle.sin(), angle.cos()], -1))
        self.encoder = encoder
        self.norm = nn.LayerNorm(D)
        self.head = nn.Linear(D, VOCAB)

    def forward(self, ids):
        return self.head(self.norm(self.encoder(self.embed(ids) + self.pos)))


def he(layer):
    nn.init.kaiming_normal_(layer.weight, nonlinearity="relu")
    nn.init.zeros_(layer.bias)
    return layer
