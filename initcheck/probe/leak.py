"""Whether one sample's output depends on the others in its batch.

The experiment costs two more forward passes, so it runs only after an op was seen to work along an
axis of the batch's size.
"""

import math
from dataclasses import replace

import torch
from torch import Tensor, nn

from initcheck.probe import ops
from initcheck.probe.anatomy import Anatomy
from initcheck.probe.guard import weights_kept
from initcheck.probe.roles import Call
from initcheck.probe.state import running
from initcheck.probe.task import Task, main_output, select
from initcheck.record import Leak, Mixing

_ALONG_ONE_AXIS = ops.SOFTMAXES | {"cumsum", "roll", "flip"}
_BROADCASTING = ops.SUMS | ops.PRODUCTS
_OFTEN_MEANT = ("pooling", "broadcast")


def mixes_samples(call: Call, batch: int) -> Mixing | None:
    """How this call might mix samples."""
    op, shape = call.op, call.operands[0][0].shape
    if batch < 2 or not shape:
        return None
    if op == "multi_head_attention_forward" and len(call.args[1]) == batch:
        return "attention"
    if op == "scaled_dot_product_attention" and call.argument(1, "key").shape[-2] == batch:
        return "attention"
    if op in ops.RECURRENT and len(shape) == 3 and shape[int(call.args[-1])] == batch:
        return "recurrence"
    if op in _ALONG_ONE_AXIS:
        axis = call.argument(1, "dim")
        if isinstance(axis, int) and shape[axis % len(shape)] == batch:
            return "axis"
    if op in ("mean", "sum") and shape[0] == batch and len(shape) > 1 and call.argument(1, "dim") == 0:
        return "pooling"
    pairs_up = op in _BROADCASTING and call.output.shape.count(batch) > 1 and len(call.flowing) == 2
    if pairs_up and all(tensor.shape.count(batch) == 1 for tensor, _ in call.operands):
        return "broadcast"
    if op in ops.RESHAPES and batch in shape and batch in call.output.shape:
        before, after = shape, call.output.shape
        if math.prod(before[: before.index(batch)]) != math.prod(after[: after.index(batch)]):
            return "reshape"
    return None


def confirm_leak(anatomy: Anatomy, task: Task, suspects: list[tuple[str, Mixing]]) -> Leak | None:
    # A recurrence over the batch leaves its first or its last sample alone.
    batch, middle = task.batch, task.batch // 2
    if task.step or task.batch_axis:
        return None

    def alone(tensor: Tensor) -> Tensor:
        return tensor[middle].expand_as(tensor).clone() if tensor.shape[:1] == (batch,) else tensor

    # Name a suspect that is seldom innocent, if there is one.
    module, how = min(suspects, key=lambda suspect: suspect[1] in ("reshape", *_OFTEN_MEANT))
    try:
        together = _output(anatomy, task.copied_to(anatomy.device))
        # Scores of every sample against every other, as in contrastive models, mix them on purpose.
        if together.shape == (batch, batch) or together.shape[:1] != (batch,):
            return None
        apart = _output(anatomy, task.copied_to(anatomy.device).changed(alone))
    except Exception:  # in eval mode a model may return classes, or need other inputs
        return Leak(module, how, None, certain=False)
    change = ((together[middle] - apart[middle]).float().norm() / together[middle].float().norm()).item()
    rounding = torch.finfo(task.autocast or together.dtype).eps
    if not change > max(1e-3, 10 * rounding):
        return None
    # Axis 0 of a given batch may be time or a graph's nodes. It is not, if the model pools another axis away.
    first = task.inputs[0]
    pools_sequence = first.ndim > 1 + first.is_floating_point() and together.ndim == 2
    return Leak(module, how, change, certain=how not in _OFTEN_MEANT and (task.batch_axis == 0 or pools_sequence))


def _output(anatomy: Anatomy, task: Task) -> Tensor:
    with running(anatomy, replace(task, train=False)):
        for module in anatomy.modules.values():
            module.training = False
            if isinstance(module, nn.modules.batchnorm._BatchNorm) and module.running_mean is None:
                module.forward = nn.Identity().forward  # type: ignore[method-assign]
        with weights_kept(anatomy), task.precision(anatomy.device):
            result = task.forward(anatomy.model)
        return main_output(result if task.output is None else select(result, task.output)).detach()
