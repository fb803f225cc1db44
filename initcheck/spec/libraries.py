"""Models from timm, transformers and Hydra, and what those libraries tell about inputs and loss."""

from typing import Any

import torch
from torch import nn

from initcheck.errors import InitcheckError, describe, nearest
from initcheck.spec.imports import with_objects
from initcheck.spec.load import Source

_SEQUENCE = 32


def from_timm(source: Source) -> nn.Module:
    import timm

    model = source.spec.model
    name = str(model.timm)
    if ":" not in name and not timm.is_model(name):
        raise InitcheckError(f"timm has no model {name!r}.{nearest(name, timm.list_models())}")
    return timm.create_model(name, pretrained=model.pretrained, **with_objects(model.args, source))


def from_transformers(source: Source) -> nn.Module:
    import transformers

    model, dtype = source.spec.model, getattr(torch, source.spec.dtype or "float32")
    name, trust = str(model.transformers), {"trust_remote_code": model.trust_remote_code}
    local = source.path(name)
    if local.exists():
        name = str(local.parent if local.is_file() and model.pretrained else local)
    if not local.exists() and name in transformers.CONFIG_MAPPING and not model.pretrained:
        load_config = lambda **args: transformers.AutoConfig.for_model(name, **args)  # noqa: E731
    else:
        saved = transformers.AutoConfig.from_pretrained(name, **trust)
        given = transformers.PretrainedConfig.get_config_dict(name)[0]
        if "num_labels" in model.args:
            given = {key: value for key, value in given.items() if key not in ("id2label", "label2id")}
        # Overrides go through the constructor, so that sizes derived from them follow.
        load_config = lambda **args: type(saved).from_dict({**given, **args})  # noqa: E731
    plain = load_config()
    for key in model.args:
        if not hasattr(plain, key):
            raise InitcheckError(f"{type(plain).__name__} has no {key!r}.{nearest(key, plain.to_dict())}")
    config = load_config(**{plain.attribute_map.get(key, key): value for key, value in model.args.items()})
    config.architectures = config.architectures or []  # transformers walks it for a type with several classes
    auto = _auto_class(transformers, config, model.task)
    if model.pretrained:
        new_head = "num_labels" in model.args
        try:
            return auto.from_pretrained(name, config=config, dtype=dtype, ignore_mismatched_sizes=new_head, **trust)
        except Exception as error:
            raise InitcheckError(f"cannot load the weights of {name}: {describe(error)}") from error
    return auto.from_config(config, dtype=dtype, **trust)


def _auto_class(transformers: Any, config: Any, task: str | None) -> Any:
    autos = {n.removeprefix("AutoModelFor"): n for n in dir(transformers) if n.startswith("AutoModelFor")}
    if task is not None:
        if task not in autos:
            raise InitcheckError(f"unknown task {task!r}.{nearest(task, autos)}")
        return getattr(transformers, autos[task])
    architecture = (config.architectures or [""])[0]
    named = [task for task in autos if architecture.endswith(f"For{task}")]
    if architecture.endswith("Model") and not architecture.endswith("LMHeadModel"):
        return transformers.AutoModel
    for task in [*named, "Seq2SeqLM", "SpeechSeq2Seq", "MaskedLM", "CausalLM", "ImageClassification"]:
        if type(config) in getattr(transformers, autos[task])._model_mapping:
            return getattr(transformers, autos[task])
    return transformers.AutoModel


def from_hydra(source: Source) -> Any:
    import hydra
    from omegaconf import OmegaConf

    spec = source.spec.model.hydra
    assert spec is not None
    file = source.path(spec.config).resolve()
    with hydra.initialize_config_dir(str(file.parent), version_base=None):
        config = hydra.compose(file.stem, spec.overrides)
    if (node := OmegaConf.select(config, spec.key)) is None:
        raise InitcheckError(f"{file} has no key {spec.key!r}.{nearest(spec.key, map(str, config))}")
    return hydra.utils.instantiate(node, **with_objects(source.spec.model.args, source))


def with_lora(model: nn.Module, arguments: dict[str, Any]) -> nn.Module:
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(**arguments))


def told_by_library(model: nn.Module) -> dict[str, Any]:
    """The `input` or `inputs`, and the `loss`, that a model's library implies."""
    model = model.get_base_model() if hasattr(model, "peft_config") and hasattr(model, "get_base_model") else model  # type: ignore[operator]
    package = type(model).__module__.split(".")
    if hasattr(model, "main_input_name") and hasattr(model, "config"):
        return _told_by_transformers(model)
    if isinstance(config := getattr(model, "pretrained_cfg", None), dict):
        size = getattr(getattr(model, "patch_embed", None), "img_size", None) or config["input_size"][1:]
        channels = getattr(model, "in_chans", config["input_size"][0])
        return {"input": {"shape": [channels, *size]}} | ({"loss": "cross_entropy"} if model.num_classes else {})
    if package[:2] == ["torchvision", "models"] and len(package) == 3:  # the classifiers
        side = getattr(model, "image_size", 299 if package[2] == "inception" else 224)
        return {"input": {"shape": [3, side, side]}, "loss": "cross_entropy"}
    if isinstance(example := getattr(model, "example_input_array", None), torch.Tensor) and example.is_floating_point():
        return {"input": {"shape": list(example.shape[1:])}}
    return {}


def _told_by_transformers(model: Any) -> dict[str, Any]:
    config, main, kind = model.config, model.main_input_name, type(model).__name__
    inputs: dict[str, Any] = {}
    text = config.get_text_config()
    tokens = {"shape": [min(_SEQUENCE, getattr(text, "max_position_embeddings", None) or _SEQUENCE)]}
    tokens["tokens"] = getattr(text, "vocab_size", None)  # type: ignore[assignment]
    if main == "input_ids" and tokens["tokens"]:
        inputs[main] = tokens
    elif main == "pixel_values":
        size = getattr(config, "image_size", 224)
        inputs[main] = {"shape": [getattr(config, "num_channels", 3), *([size] * 2 if isinstance(size, int) else size)]}
    elif main == "input_values":
        inputs[main] = {"shape": [16000]}
    elif main == "input_features" and all(hasattr(config, key) for key in ("num_mel_bins", "max_source_positions")):
        inputs[main] = {"shape": [config.num_mel_bins, 2 * config.max_source_positions]}
    else:
        return {}
    if getattr(config, "is_encoder_decoder", False) and tokens["tokens"]:
        inputs["decoder_input_ids"] = dict(tokens)
    if kind.endswith("Classification") and config.num_labels == 1:
        return {"inputs": inputs, "loss": "mse"}
    scores_classes = kind.endswith(("LM", "LMHeadModel", "Classification", "ConditionalGeneration", "CTC"))
    return {"inputs": inputs} | ({"loss": "cross_entropy"} if scores_classes else {})
