"""Loading a checkpoint under a model that may have a new head."""

from collections.abc import Mapping, Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from torch import Tensor, nn

from initcheck.errors import InitcheckError
from initcheck.schemes.draws import write
from initcheck.spec.files import read_tensors

_NESTS = ("state_dict", "model_state_dict", "model")
_PREFIXES = ("module.", "_orig_mod.", "model.")


def load_checkpoint(model: nn.Module, path: Path, fresh: Sequence[str]) -> list[Tensor]:
    """Returns the model's tensors that were filled."""
    own = model.state_dict(keep_vars=True)
    saved = _weights(read_tensors(path, "checkpoint"), own, path)
    for pattern in fresh:
        if not any(fnmatchcase(name, pattern) for name in own):
            raise InitcheckError(f"model.fresh: {pattern!r} matches no parameter")
    shared = [name for name in own if name in saved and not any(fnmatchcase(name, glob) for glob in fresh)]
    if not shared:
        first = f"it has {next(iter(saved))!r}, the model has {next(iter(own), None)!r}"
        raise InitcheckError(f"the checkpoint {path} shares no name with the model: {first}")
    # A last layer with another number of outputs is a new head. Any other misfit is the wrong file.
    head = [name for name, _ in model.named_parameters()][-1].rpartition(".")[0]
    filled = []
    for name in shared:
        theirs, ours = saved[name].shape, own[name].shape
        if theirs == ours:
            write(own[name], saved[name])
            filled.append(own[name])
        elif name.rpartition(".")[0] != head or theirs[1:] != ours[1:]:
            raise InitcheckError(
                f"the checkpoint {path} does not fit: {name} is {list(theirs)} there and {list(ours)} in the "
                "model. If that layer is meant to start fresh, list it under model.fresh."
            )
    return filled


def _weights(content: object, own: Mapping[str, Tensor], path: Path) -> dict[str, Tensor]:
    if isinstance(content, Mapping):
        content = next((content[key] for key in _NESTS if isinstance(content.get(key), Mapping)), content)
    items = content.items() if isinstance(content, Mapping) else ()
    saved = {str(name): value for name, value in items if isinstance(value, Tensor)}
    if not saved:
        raise InitcheckError(f"the checkpoint {path} holds no named tensors")
    for prefix in _PREFIXES * 2:  # left by DDP, torch.compile and Lightning, in any order
        if not saved.keys() & own.keys():
            saved = {name.removeprefix(prefix): value for name, value in saved.items()}
    return saved
