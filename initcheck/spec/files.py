"""Reading tensors from files, without running any code that a file holds."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import numpy as np
import torch

from initcheck.errors import InitcheckError, describe


def read_tensors(path: Path, what: str) -> Any:
    try:
        if path.suffix == ".safetensors":
            from safetensors.torch import load_file

            return load_file(path)
        if path.suffix == ".npz":
            with np.load(path) as arrays:
                return {name: torch.from_numpy(array) for name, array in arrays.items() if array.dtype.kind not in "SU"}
        if path.suffix == ".npy":
            return torch.from_numpy(np.load(path))
        # Mapped, so that a rank reads only its own shards. The format from before torch 1.6 cannot be.
        return torch.load(path, map_location="cpu", weights_only=True, mmap=zipfile.is_zipfile(path))
    except pickle.UnpicklingError as error:
        problem = "it is damaged, or holds objects other than tensors. Save a state_dict or plain tensors"
        raise InitcheckError(f"cannot read the {what} {path}: {problem}") from error
    except Exception as error:
        raise InitcheckError(f"cannot read the {what} {path}: {describe(error).splitlines()[0]}") from error
