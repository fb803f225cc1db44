"""One function a scheme. Each fills `w`, laid out as (out, in, *kernel).

`initcheck fix` prints these functions as they stand here, so they use only the imports below
and each other.
"""

import math
import zlib
from collections.abc import Callable

import torch


def fill(tensors: dict, name: str, scheme: Callable, options: dict, seed: int) -> None:
    """Each tensor has its own random stream, so its values depend on no other tensor and no device."""
    options, tensor = dict(options), tensors[name]
    if "weight" in options:
        weight = tensors[options["weight"]].detach()
        options["weight"] = (weight.full_tensor() if hasattr(weight, "device_mesh") else weight).float().cpu()
    values = torch.empty(tensor.shape, dtype=torch.promote_types(tensor.dtype, torch.float32), device="cpu")
    laid_out = values.transpose(0, 1) if options.pop("transposed", False) else values
    blocks = options.pop("blocks", 1)  # fused gates or projections, each drawn on its own
    padding_row, lengths = options.pop("padding_row", None), tensors.get(options.pop("lengths", None))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(zlib.crc32(f"{seed} {name}".encode()))
        for block in laid_out.chunk(blocks) if blocks > 1 else [laid_out]:
            scheme(block, **options)
    if padding_row is not None:
        values[padding_row] = 0
    if lengths is not None:  # weight norm: make the drawn values the effective weight
        axes = [axis for axis in range(values.ndim) if lengths.ndim == 0 or lengths.shape[axis] == 1]
        norms = torch.linalg.vector_norm(values, dim=axes, keepdim=True)
        write(lengths, norms.view(lengths.shape))
        values += norms == 0
    write(tensor, values)


def write(tensor: torch.Tensor, values: torch.Tensor) -> None:
    if hasattr(tensor, "device_mesh"):  # sharded: keep this rank's part
        from torch.distributed.tensor import distribute_tensor

        values = distribute_tensor(values.to(tensor.device), tensor.device_mesh, tensor.placements, src_data_rank=None)  # type: ignore[attr-defined]
    with torch.no_grad():
        tensor.copy_(values)


def with_std(w: torch.Tensor, std: float, distribution: str) -> None:
    if distribution == "uniform":
        w.uniform_(-math.sqrt(3) * std, math.sqrt(3) * std)
    else:
        w.normal_(0, std)


def zeros(w: torch.Tensor) -> None:
    w.zero_()


def ones(w: torch.Tensor) -> None:
    w.fill_(1)


def constant(w: torch.Tensor, value: float) -> None:
    w.fill_(value)


def normal(w: torch.Tensor, mean: float = 0.0, std: float = 1.0) -> None:
    w.normal_(mean, std)


def uniform(w: torch.Tensor, low: float = 0.0, high: float = 1.0) -> None:
    w.uniform_(low, high)


def truncated_normal(w: torch.Tensor, mean: float = 0.0, std: float = 1.0, cutoff: float = 2.0) -> None:
    """The cutoff is in stds; PyTorch's own bounds are absolute."""
    torch.nn.init.trunc_normal_(w, 0, 1, -cutoff, cutoff).mul_(std).add_(mean)


def lecun(w: torch.Tensor, fan_in: float, gain: float = 1.0, distribution: str = "normal") -> None:
    with_std(w, gain / math.sqrt(fan_in), distribution)


def xavier(w: torch.Tensor, fan_in: float, fan_out: float, gain: float = 1.0, distribution: str = "normal") -> None:
    with_std(w, gain * math.sqrt(2 / (fan_in + fan_out)), distribution)


def he(
    w: torch.Tensor,
    fan_in: float,
    fan_out: float,
    gain: float = 1.0,
    slope: float = 0.0,
    mode: str = "fan_in",
    distribution: str = "normal",
) -> None:
    fan = fan_in if mode == "fan_in" else fan_out
    with_std(w, gain * math.sqrt(2 / ((1 + slope**2) * fan)), distribution)


def orthogonal(w: torch.Tensor, gain: float = 1.0) -> None:
    """Every singular value equals the gain."""
    w.copy_(torch.nn.init.orthogonal_(w.new_empty(w.shape), gain))


def identity(w: torch.Tensor, gain: float = 1.0, groups: int = 1) -> None:
    for group in w.zero_().chunk(groups):
        centre(group).diagonal().fill_(gain)


def residual(w: torch.Tensor, depth: int, std: float = 0.02, distribution: str = "normal") -> None:
    """For a branch's last layer; `depth` counts the residual additions."""
    with_std(w, std / math.sqrt(depth), distribution)


def sparse(w: torch.Tensor, fan_in: float, density: float = 0.1, gain: float = 1.0) -> None:
    """Every unit keeps the same number of inputs, and the scale counts only those."""
    inputs = w[0].numel()
    live = max(1, round(density * inputs))
    kept = torch.rand(len(w), inputs, device=w.device).argsort(1).argsort(1) < live
    w.normal_(0, gain / math.sqrt(fan_in * live / inputs)).mul_(kept.view(w.shape))


def embedding(w: torch.Tensor, gain: float = 1.0, distribution: str = "normal") -> None:
    with_std(w, gain / math.sqrt(w.shape[-1]), distribution)


def unit_norm(w: torch.Tensor, gain: float = 1.0) -> None:
    w.normal_()
    w.mul_(gain / w.norm(dim=-1, keepdim=True))


def forget_bias(w: torch.Tensor, value: float = 1.0, gates: int = 4) -> None:
    """The second gate: an LSTM's forget gate, a GRU's update gate."""
    w.zero_().chunk(gates)[1].fill_(value)


def class_prior(w: torch.Tensor, prior: float | list[float]) -> None:
    """One number is the rate of a sigmoid output; a list holds the frequencies of softmax classes."""
    odds = torch.tensor(prior, dtype=w.dtype)
    w.copy_(odds.logit() if odds.numel() == 1 else (odds / odds.sum()).log())


def mirrored(w: torch.Tensor, gain: float = 1.0, halves: str = "both") -> None:
    """[[A, -A], [-A, A]]. Since relu(x) - relu(-x) = x, a stack of these starts out linear and orthogonal."""
    rows, columns = (1 if halves == "inputs" else 2), (1 if halves == "outputs" else 2)
    source = w if halves == "outputs" else centre(w.zero_())
    height, width = len(source) // rows, source.shape[1] // columns
    a = source.new_empty(height, width, *source.shape[2:])
    orthogonal(a, gain * math.sqrt(max(1, height / a[0].numel())))
    source.zero_()
    for row in range(rows):
        for column in range(columns):
            sign = 1 if row == column else -1
            source[row * height : (row + 1) * height, column * width : (column + 1) * width] = sign * a


def delta_orthogonal(w: torch.Tensor, gain: float = 1.0) -> None:
    """An orthogonal matrix at the kernel's centre tap, scaled to keep the size of each value."""
    orthogonal(centre(w.zero_()), gain * math.sqrt(max(1, len(w) / w.shape[1])))


def centred_bias(w: torch.Tensor, weight: torch.Tensor, mean: float = 0.5) -> None:
    """Cancels the mean of the layer's inputs, which is 0.5 after a sigmoid."""
    w.copy_(-mean * weight.flatten(1).sum(1))


def centre(w: torch.Tensor) -> torch.Tensor:
    while w.ndim > 2:
        w = w[..., w.shape[-1] // 2]
    return w
