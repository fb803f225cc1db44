"""Models of kinds that the other sets lack, each as it is usually written, and with a planted fault."""

import itertools
import math

import torch
from torch import nn
from torch.nn import functional as F


def mlp(*sizes, activation=nn.ReLU):
    layers = []
    for n_in, n_out in itertools.pairwise(sizes):
        layers += [nn.Linear(n_in, n_out), activation()]
    return nn.Sequential(*layers[:-1])


def drawn(model, std):
    for module in model.modules():
        if isinstance(module, nn.Conv2d | nn.ConvTranspose2d):
            nn.init.normal_(module.weight, 0, std)
        elif isinstance(module, nn.BatchNorm2d):
            nn.init.normal_(module.weight, 1, std)
    return model


class UNet(nn.Module):
    def __init__(self, widths=(16, 32, 64, 128)):
        super().__init__()

        def double(n_in, n_out):
            halves = [(nn.Conv2d(n, n_out, 3, padding=1), nn.BatchNorm2d(n_out), nn.ReLU(True)) for n in (n_in, n_out)]
            return nn.Sequential(*halves[0], *halves[1])

        self.down = nn.ModuleList(double(a, b) for a, b in zip((3, *widths), widths, strict=False))
        self.rise = nn.ModuleList(nn.ConvTranspose2d(2 * n, n, 2, 2) for n in widths[-2::-1])
        self.up = nn.ModuleList(double(2 * n, n) for n in widths[-2::-1])
        self.head = nn.Conv2d(widths[0], 5, 1)

    def forward(self, x):
        skips = []
        for block in self.down:
            skips.append(x := block(F.max_pool2d(x, 2) if skips else x))
        for rise, block, skip in zip(self.rise, self.up, skips[-2::-1], strict=True):
            x = block(torch.cat([skip, rise(x)], 1))
        return self.head(x)


def dcgan_generator():
    layers = [nn.ConvTranspose2d(100, 256, 4, bias=False)]
    for n_in, n_out in ((256, 128), (128, 64), (64, 3)):
        layers += [nn.BatchNorm2d(n_in), nn.ReLU(True), nn.ConvTranspose2d(n_in, n_out, 4, 2, 1, bias=False)]
    return drawn(nn.Sequential(*layers, nn.Tanh()), 0.02)


def dcgan_discriminator():
    layers = [nn.Conv2d(3, 64, 4, 2, 1, bias=False), nn.LeakyReLU(0.2, True)]
    for n in (64, 128):
        layers += [nn.Conv2d(n, 2 * n, 4, 2, 1, bias=False), nn.BatchNorm2d(2 * n), nn.LeakyReLU(0.2, True)]
    return drawn(nn.Sequential(*layers, nn.Conv2d(256, 1, 4, bias=False), nn.Flatten()), 0.02)


def spectral_discriminator():
    layers = []
    for n_in, n_out in ((3, 32), (32, 64), (64, 128)):
        layers += [nn.utils.parametrizations.spectral_norm(nn.Conv2d(n_in, n_out, 4, 2, 1)), nn.LeakyReLU(0.2)]
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(2048, 1))


class DiTBlock(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.attn = nn.MultiheadAttention(width, 4, batch_first=True)
        self.mlp = mlp(width, 4 * width, width, activation=nn.GELU)
        self.modulation = nn.Linear(width, 6 * width)

    def forward(self, x, condition):
        shift, scale, gate, shift2, scale2, gate2 = self.modulation(F.silu(condition))[:, None].chunk(6, -1)
        h = F.layer_norm(x, x.shape[-1:]) * (1 + scale) + shift
        x = x + gate * self.attn(h, h, h, need_weights=False)[0]
        return x + gate2 * self.mlp(F.layer_norm(x, x.shape[-1:]) * (1 + scale2) + shift2)


class DiT(nn.Module):
    def __init__(self, width=96):
        super().__init__()
        self.patches = nn.Conv2d(4, width, 2, 2)
        self.time = mlp(64, width, width, activation=nn.SiLU)
        self.blocks = nn.ModuleList(DiTBlock(width) for _ in range(6))
        self.head = nn.Linear(width, 16)
        for layer in (self.head, *(block.modulation for block in self.blocks)):
            nn.init.zeros_(layer.weight)
            nn.init.zeros_(layer.bias)

    def forward(self, x, t):
        angles = t[:, None].float() * torch.exp(-math.log(1e4) * torch.arange(32, device=t.device) / 32)
        condition = self.time(torch.cat([angles.cos(), angles.sin()], -1))
        x = self.patches(x).flatten(2).mT
        for block in self.blocks:
            x = block(x, condition)
        return self.head(F.layer_norm(x, x.shape[-1:]))


def autoencoder():
    return nn.Sequential(mlp(784, 256, 32), mlp(32, 256, 784), nn.Sigmoid())


class VAE(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.Linear(784, 400), mlp(20, 400, 784)
        self.mean, self.log_var = nn.Linear(400, 20), nn.Linear(400, 20)

    def forward(self, x):
        h = F.relu(self.encoder(x))
        mean, log_var = self.mean(h), self.log_var(h)
        return self.decoder(mean + torch.randn_like(mean) * (log_var / 2).exp()).sigmoid(), mean, log_var


class LSTMLanguageModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(2000, 200), nn.Dropout(0.5)
        self.lstm = nn.LSTM(200, 200, 2, dropout=0.5, batch_first=True)
        self.head = nn.Linear(200, 2000)
        for weight in (self.embed.weight, self.head.weight):
            nn.init.uniform_(weight, -0.1, 0.1)

    def forward(self, ids):
        return self.head(self.drop(self.lstm(self.drop(self.embed(ids)))[0]))


class Seq2Seq(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed = nn.Embedding(500, width)
        self.encoder, self.cell = nn.GRU(width, width, batch_first=True), nn.GRUCell(2 * width, width)
        self.query, self.head = nn.Linear(width, width), nn.Linear(width, 500)

    def forward(self, source, target):
        memory, (state,) = self.encoder(self.embed(source))
        states = []
        for token in self.embed(target).unbind(1):
            weights = (self.query(state)[:, None] @ memory.mT).softmax(-1)
            states.append(state := self.cell(torch.cat([token, (weights @ memory)[:, 0]], -1), state))
        return self.head(torch.stack(states, 1))


class GraphNetwork(nn.Module):
    """The batch is the graph's nodes, and each passes messages to its neighbours on a ring."""

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in ((50, 64), (64, 64), (64, 7)))
        for layer in self.layers:
            nn.init.xavier_uniform_(layer.weight)

    def forward(self, x):
        nodes = torch.arange(len(x), device=x.device)
        for layer in self.layers:
            h = layer(x)
            x = h.index_add(0, (nodes + 1) % len(x), h).index_add(0, (nodes + 7) % len(x), h) / 3
            x = x if layer is self.layers[-1] else F.dropout(F.relu(x), 0.5, self.training)
        return x


class WaveNet(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.stem = nn.Conv1d(1, width, 1)
        self.dilated = nn.ModuleList(nn.Conv1d(width, 2 * width, 2, dilation=2**i) for i in range(8))
        self.mix = nn.ModuleList(nn.Conv1d(width, 2 * width, 1) for _ in range(8))
        self.head = nn.Sequential(nn.ReLU(), nn.Conv1d(width, width, 1), nn.ReLU(), nn.Conv1d(width, 256, 1))

    def forward(self, x):
        x, skips = self.stem(x), 0
        for dilated, mix in zip(self.dilated, self.mix, strict=True):
            signal, gate = dilated(F.pad(x, (dilated.dilation[0], 0))).chunk(2, 1)
            residual, skip = mix(signal.tanh() * gate.sigmoid()).chunk(2, 1)
            x, skips = x + residual, skips + skip
        return self.head(skips).mT


class Policy(nn.Module):
    def __init__(self):
        super().__init__()
        self.actor, self.critic = (mlp(17, 64, 64, 6, activation=nn.Tanh), mlp(17, 64, 64, 1, activation=nn.Tanh))
        self.log_std = nn.Parameter(torch.zeros(6))
        for net, last_gain in ((self.actor, 0.01), (self.critic, 1)):
            for layer in net[::2]:
                nn.init.orthogonal_(layer.weight, last_gain if layer is net[-1] else 2**0.5)
                nn.init.zeros_(layer.bias)

    def forward(self, x):
        return torch.distributions.Normal(self.actor(x), self.log_std.exp()), self.critic(x)


class DQN(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = ((4, 32, 8, 4), (32, 64, 4, 2), (64, 64, 3, 1))
        self.features = nn.Sequential(*(part for size in sizes for part in (nn.Conv2d(*size), nn.ReLU())))
        self.head = mlp(3136, 512, 6)

    def forward(self, frames):
        return self.head(self.features(frames / 255).flatten(1))


class Siren(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Linear(a, b) for a, b in ((2, 128), *[(128, 128)] * 3, (128, 3)))
        for layer in self.layers:
            bound = 1 / 2 if layer is self.layers[0] else math.sqrt(6 / 128) / 30
            nn.init.uniform_(layer.weight, -bound, bound)

    def forward(self, x):
        for layer in self.layers[:-1]:
            x = torch.sin(30 * layer(x))
        return self.layers[-1](x)


class PointNet(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = ((3, 64), (64, 128), (128, 256))
        self.points = nn.Sequential(*(p for a, b in sizes for p in (nn.Conv1d(a, b, 1), nn.BatchNorm1d(b), nn.ReLU())))
        self.head = nn.Sequential(nn.Linear(256, 128), nn.BatchNorm1d(128), nn.ReLU(), nn.Linear(128, 40))

    def forward(self, x):
        return self.head(self.points(x).max(2).values)


class TwoTowers(nn.Module):
    def __init__(self):
        super().__init__()
        self.users, self.items = nn.Embedding(1000, 32, sparse=True), nn.EmbeddingBag(5000, 32)
        self.left, self.right = mlp(32, 64, 32), mlp(32, 64, 32)
        self.scale = nn.Parameter(torch.tensor(1 / 0.07).log())

    def forward(self, user, items):
        left, right = self.left(self.users(user)), self.right(self.items(items))
        return self.scale.exp() * F.normalize(left, dim=-1) @ F.normalize(right, dim=-1).T


class SuperResolution(nn.Module):
    def __init__(self, width=32):
        super().__init__()
        self.stem = nn.Conv2d(3, width, 3, padding=1)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1))
            for _ in range(8)
        )
        self.tail = nn.Sequential(nn.Conv2d(width, 4 * width, 3, padding=1), nn.PixelShuffle(2), nn.Conv2d(width, 3, 3))

    def forward(self, x):
        h = x = self.stem(x)
        for block in self.blocks:
            h = h + 0.1 * block(h)
        return self.tail(x + h)


class Translator(nn.Module):
    def __init__(self, width=64):
        super().__init__()
        self.embed, self.head = nn.Embedding(800, width), nn.Linear(width, 800)
        self.core = nn.Transformer(width, 4, 3, 3, 4 * width, batch_first=True)

    def forward(self, source, target):
        return self.head(self.core(self.embed(source), self.embed(target)))


class Detector(nn.Module):
    """torchvision's RetinaNet in train mode, which returns its losses."""

    def __init__(self):
        from torchvision.models.detection import retinanet_resnet50_fpn

        super().__init__()
        self.net = retinanet_resnet50_fpn(weights=None, weights_backbone=None, min_size=128, max_size=128)

    def forward(self, images):
        target = {"boxes": torch.tensor([[10.0, 20, 90, 100]]), "labels": torch.tensor([3])}
        return self.net(list(images), [{key: value.to(images.device) for key, value in target.items()}] * len(images))


def segmenter():
    from torchvision.models.segmentation import lraspp_mobilenet_v3_large

    return lraspp_mobilenet_v3_large(weights=None, weights_backbone=None)


def diffusion_unet():
    from diffusers import UNet2DModel

    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return UNet2DModel(16, block_out_channels=(32, 64), **blocks)


def speech_recognizer():
    from transformers import Wav2Vec2Config, Wav2Vec2ForCTC

    sizes = {"hidden_size": 128, "num_hidden_layers": 4, "num_attention_heads": 4, "intermediate_size": 256}
    return Wav2Vec2ForCTC(Wav2Vec2Config(conv_dim=[64] * 7, **sizes))


@torch.no_grad()
def build(kind, fault=None, at=None):
    model = globals()[kind]()
    if fault:
        tensor = model.get_parameter(at)
        values = {
            "empty": torch.empty_like, "zero": torch.zeros_like, "positive": torch.rand_like, "unit": torch.randn_like,
            "tiny": lambda t: t / 100, "huge": lambda t: t * 100, "constant": lambda t: torch.full_like(t, 0.05),
            "negative": lambda t: t - 5,
        }  # fmt: skip
        tensor.copy_(values[fault](tensor))
    return model
