"""The loss of a model that knows nothing, worked out from the loss function that the pass called."""

import math
from dataclasses import replace

import torch
from torch import Tensor

from initcheck.probe import ops, samples
from initcheck.probe.alignment import label_fit
from initcheck.probe.roles import Call
from initcheck.probe.task import Task
from initcheck.probe.tensors import floats_in
from initcheck.record import Loss

_EVIDENCE = 5.0  # standard errors by which labels must be uneven before they count as a prior
_FEWEST_TARGETS = 32  # values, for a fit to be more than luck
_MOST_TARGETS = 1 << 20  # that are compared, to spare copies of a large output


@torch.no_grad()
def describe_loss(task: Task, objective: Tensor, calls: list[tuple[Call, int | None]], result: object) -> Loss:
    if not task.has_loss:
        return Loss("none")
    value = objective.item()
    drawn = task.targets is None and (isinstance(task.loss, str) or not task.real)
    loss = Loss("custom", value, drawn=drawn)
    # Chance is known only for a standard function, averaged.
    averaged = [(call, scores) for call, scores in calls if _is_averaged(call.kwargs)]
    values = map(float, samples.arrays([call.output.detach() for call, _ in averaged]))
    terms = [
        (Loss(ops.LOSSES[call.op], part, drawn=drawn, scores=scores), call)
        for (call, scores), part in zip(averaged, values, strict=True)
    ]
    if whole := [term for term in terms if _same(term[0].value, value)]:
        loss = _with_chance(*whole[-1], task)
    elif leading := [term for term in terms if term[0].over_classes and (term[0].value or 0) < 4 * value]:
        # A yes-or-no term may cover the positives alone, and one with a small weight hardly counts.
        worst = max(leading, key=lambda term: term[0].value or 0)
        loss = loss._replace(term=_with_chance(*worst, replace(task, class_prior=None)))
    if not whole:
        loss = _with_rate_of_positives(loss, calls, task)._replace(explained=_explained_by(result, task.targets))
    return loss._replace(expected=task.expected, at_zero=task.expected) if task.expected else loss


def _explained_by(result: object, targets: object) -> float:
    """For a loss of the user's own, by the first output that is shaped as the targets are."""
    if isinstance(targets, Tensor) and _is_dense(targets) and targets.is_floating_point() and targets.numel() > 1:
        for output in filter(_is_dense, floats_in(result)):
            if output.squeeze().shape == targets.squeeze().shape:
                step = 1 + targets.numel() // _MOST_TARGETS
                guess, truth = (each.reshape(len(targets), -1)[:, ::step] for each in (output, targets))
                errors = guess.to(truth.device) - truth.float()
                return _explained(errors.abs().square().mean().item(), _variance(truth), truth)
    return 0.0


def _is_dense(tensor: Tensor) -> bool:
    return type(tensor) is Tensor and tensor.layout == torch.strided and not tensor.is_nested


def _explained(error: float, variance: float, targets: Tensor) -> float:
    return 1 - error / variance if variance > 0 and targets.numel() >= _FEWEST_TARGETS else 0.0


def _variance(targets: Tensor) -> float:
    """The squared error of the best guess that ignores the input."""
    if targets.numel() < 2:
        return 0.0
    return targets.float().var(0 if len(targets) > 1 else None).mean().nan_to_num().item()


def _with_rate_of_positives(loss: Loss, calls: list[tuple[Call, int | None]], task: Task) -> Loss:
    """Detectors sum or reweigh their yes-or-no terms, which hides chance and not that rate."""
    binary = [term for term in calls if ops.LOSSES[term[0].op].startswith("bce")]
    if not (filled := [term for term in binary if term[0].operands[0][0].numel()]):
        return loss
    call, scores = max(filled, key=lambda term: term[0].operands[0][0].numel())
    told = replace(task, class_prior=None) if len(binary) < len(calls) else task  # it may be another term's
    rated = _with_chance(Loss(ops.LOSSES[call.op], drawn=loss.drawn), call, told)
    return loss._replace(scores=scores, prior=rated.prior, prior_gap=rated.prior_gap) if rated.prior else loss


def _is_averaged(options: dict) -> bool:
    """PyTorch still takes two older arguments, which override `reduction`."""
    older = [options[name] for name in ("size_average", "reduce") if options.get(name) is not None]
    return all(older) if older else options.get("reduction", "mean") == "mean"


def _same(first: float | None, second: float) -> bool:
    return first == second or (math.isnan(first or 0) and math.isnan(second))


def _with_chance(loss: Loss, call: Call, task: Task) -> Loss:
    output, targets = call.argument(0, "input"), call.argument(1, "target")
    if loss.over_classes:
        return _for_classes(loss, output, targets, call.kwargs, task)
    if any(call.kwargs.get(name) is not None for name in ("weight", "pos_weight")):
        return loss
    targets = targets.float()
    if loss.kind == "mse":
        if loss.drawn and isinstance(task.loss, str):
            return loss._replace(expected=1.0, at_zero=1.0)
        variance = _variance(targets)
        explained = _explained(loss.value or 0, variance, targets)
        return loss._replace(expected=variance, at_zero=targets.square().mean().item(), explained=explained)
    rate = sum(task.class_prior) / len(task.class_prior) if task.class_prior else targets.mean().item()
    uneven = task.class_prior or (not loss.drawn and abs(rate - 0.5) * 2 * targets.numel() ** 0.5 > _EVIDENCE)
    loss = loss._replace(expected=math.log(2), at_zero=math.log(2))
    if not uneven or not 0 < rate < 1 or targets.min() < 0:  # missing labels are often negative
        return loss
    predicted = (output.float().sigmoid() if loss.kind == "bce_with_logits" else output).mean().item()
    return _with_prior(loss, *torch.tensor([[1 - rate, rate], [1 - predicted, predicted]], device="cpu"))


def _for_classes(loss: Loss, scores: Tensor, targets: Tensor, options: dict, task: Task) -> Loss:
    axis = min(1, scores.ndim - 1)
    classes = scores.shape[axis]
    labels = targets.sum(axis).mean().item() if targets.is_floating_point() else 1  # in each sample
    if targets.is_floating_point() and not (labels > 0 and targets.min() >= 0):  # such as a policy's advantages
        return loss
    loss = loss._replace(expected=labels * math.log(classes), at_zero=labels * math.log(classes))
    counts = None
    if not (loss.drawn or targets.is_floating_point()):
        counted = targets[targets != options.get("ignore_index", -100)].flatten().cpu()
        counts = torch.bincount(counted, minlength=classes)
        loss = loss._replace(fit=label_fit(scores.movedim(axis, -1), targets, counts))
        if options.get("weight") is None and loss.value is not None and loss.value >= 0:
            loss = loss._replace(lead=_entropy(counts / counts.sum()) - loss.value)
    if task.class_prior:
        prior = torch.tensor(task.class_prior, device="cpu") / sum(task.class_prior)
    elif counts is None:
        return loss
    else:
        even = counts.sum().item() / classes
        if even < 5:
            return loss
        chi_square = ((counts - even) ** 2 / even).sum().item() * _independent_share(counted, counts, task.batch)
        if chi_square < samples.chi_square_limit(classes, _EVIDENCE):
            return loss
        if counts.count_nonzero() < 2:  # sorted data, not a prior
            return loss
        prior = counts / counts.sum()
    predicted = scores.float().softmax(axis).movedim(axis, -1).reshape(-1, classes).mean(0)
    return _with_prior(loss, prior, predicted.cpu())


def _independent_share(labels: Tensor, counts: Tensor, batch: int) -> float:
    """A label that repeats along a sequence or across a region is one draw. Each sample has one at least."""
    changes = (labels[1:] != labels[:-1]).sum().item()
    by_chance = len(labels) - counts.double().square().sum().item() / len(labels)
    return min(1.0, max(changes / max(by_chance, 1), batch / len(labels)))


def _with_prior(loss: Loss, prior: Tensor, predicted: Tensor) -> Loss:
    entropy = _entropy(prior)
    gap = -torch.xlogy(prior, predicted).sum().item() - entropy
    return loss._replace(expected=entropy, prior=tuple(prior.tolist()), prior_gap=gap)


def _entropy(shares: Tensor) -> float:
    return -torch.xlogy(shares, shares).sum().item()
