"""What a spec may say. The JSON Schema for editors is generated from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, ConfigDict, Field, model_validator

from initcheck.schemes.names import SCHEMES, parse_scheme, spelling
from initcheck.settings import Ignore, Names, Strict, Thresholds

_DTYPES = {"half": "float16", "fp16": "float16", "bf16": "bfloat16", "float": "float32", "fp32": "float32"}
_DTYPES |= {"double": "float64", "long": "int64", "int": "int64"}
_LOSSES = {"crossentropy": "cross_entropy", "ce": "cross_entropy", "mse": "mse", "bcewithlogits": "bce_with_logits"}


def _dtype(name: Any) -> Any:
    return _DTYPES.get(plain := name.lower().removeprefix("torch."), plain) if isinstance(name, str) else name


def parse_shape(shape: Any) -> Any:
    """Also `784` and `3x224x224`."""
    if isinstance(shape, str):
        sizes = shape.lower().strip("()[]").replace("x", " ").replace(",", " ").split()
        return [int(size) if size.isdecimal() else size for size in sizes]
    return [shape] if isinstance(shape, int) else shape


def _one_of(model: Strict, *keys: str) -> None:
    given = [key for key in keys if key in model.model_fields_set]
    if len(given) != 1:
        raise ValueError(
            f"needs exactly one of {', '.join(keys)}" + (f", but has {' and '.join(given)}" if given else "")
        )


Count = Annotated[int, Field(ge=1)]
FloatType = Annotated[Literal["float16", "bfloat16", "float32", "float64"], BeforeValidator(_dtype)]
AnyType = Annotated[
    Literal["float16", "bfloat16", "float32", "float64", "int64", "int32", "uint8", "bool"], BeforeValidator(_dtype)
]
Key = str | int


class InputSpec(Strict):
    """One sample of one input, or a plain value."""

    shape: Annotated[list[Count], BeforeValidator(parse_shape, json_schema_input_type=list[int] | int | str)] = []
    tokens: Count | None = Field(None, le=2**62, description="Ids below this number.")
    mean: float = 0
    std: float = Field(1, ge=0)
    range: tuple[float, float] | None = Field(None, description="Uniform from the first up to the second.")
    fill: float | None = Field(None, description="One value everywhere, as for a mask.")
    value: Any = Field(None, description="Passed as it is.")
    dtype: AnyType | None = None

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _one_of(self, "shape", "value")
        given = self.model_fields_set
        ways = [key for key in ("tokens", "range", "fill", "value") if key in given] + sorted(given & {"mean", "std"})[
            :1
        ]
        if len(ways) > 1:
            raise ValueError(f"has both {ways[0]} and {ways[1]}")
        if self.range and self.range[0] >= self.range[1]:
            raise ValueError("range must run from low to high")
        return self

    @property
    def has_only_a_shape(self) -> bool:
        return self.model_fields_set <= {"shape", "dtype"}


class HydraSpec(Strict):
    config: str = Field(description="The primary config file.")
    key: str = Field("model", description="The node to instantiate.")
    overrides: list[str] = []


class ModelSpec(Strict):
    """Where the model comes from, and what is done to it before `init`."""

    layers: list[str | dict[str, Any]] | None = Field(None, min_length=1, description="torch.nn layers by name.")
    factory: str | None = Field(None, description="file.py:name or module:name. Runs that code.")
    timm: str | None = Field(None, description="A timm model name.")
    transformers: str | None = Field(None, description="A hub name, model type, folder or config.json.")
    hydra: HydraSpec | None = None
    args: dict[str, Any] = Field({}, description="Keyword arguments, or config overrides for transformers.")
    task: str | None = Field(None, description="For transformers: CausalLM, SequenceClassification, ...")
    pretrained: bool = False
    trust_remote_code: bool = False
    meta: bool = Field(False, description="Build on the meta device, then to_empty.")
    setup: Names = Field([], description="Methods of the model to call next.")
    checkpoint: str | None = Field(None, description="A .safetensors or torch.save file of weights.")
    fresh: Names = Field([], description="Globs on parameters that the checkpoint is not to fill.")
    freeze: Names = Field([], description="Globs on parameters that do not train.")
    lora: dict[str, Any] | None = Field(None, description="Arguments of peft.LoraConfig.")
    mode: Literal["train", "as-built"] = "train"

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        sources = ("layers", "factory", "timm", "transformers", "hydra")
        _one_of(self, *sources)
        if not any(getattr(self, source) for source in sources):
            raise ValueError("names no model")
        needs = {
            "args": not self.layers,
            "meta": not self.layers,
            "task": self.transformers,
            "fresh": self.checkpoint,
            "trust_remote_code": self.transformers,
            "pretrained": self.timm or self.transformers,
        }
        for key, fits in needs.items():
            if getattr(self, key) and not fits:
                raise ValueError(f"{key} has no effect on this kind of model")
        return self


class InitRule(Strict):
    """A scheme, its options, and the parameters it fills."""

    match: Names | None = Field(None, description="Globs on parameter names.")
    scheme: str = Field(examples=list(SCHEMES))
    distribution: Literal["normal", "uniform"] | None = None
    mode: Literal["fan_in", "fan_out"] | None = None
    gain: float | None = Field(None, ge=0)
    slope: float | None = None
    mean: float | None = None
    std: float | None = Field(None, ge=0)
    value: float | None = None
    low: float | None = None
    high: float | None = None
    cutoff: float | None = Field(None, gt=0)
    depth: Count | None = None
    density: float | None = Field(None, gt=0, le=1)
    prior: Annotated[float, Field(gt=0, lt=1)] | list[Annotated[float, Field(gt=0)]] | None = None
    halves: Literal["both", "inputs", "outputs"] | None = None
    blocks: Count | None = Field(None, description="Fused matrices stacked in this one.")
    transposed: bool | None = Field(None, description="The matrix is stored as (in, out).")

    @model_validator(mode="before")
    @classmethod
    def _by_any_name(cls, rule: Any) -> Any:
        rule = {"scheme": rule} if isinstance(rule, str) else rule
        if isinstance(rule, dict) and isinstance(rule.get("scheme"), str):
            return {**rule, **parse_scheme(rule["scheme"])}
        return rule

    def options(self) -> dict[str, Any]:
        return self.model_dump(exclude_none=True, exclude={"match", "scheme"})


class LossSpec(Strict):
    """A loss by name or function, the model's own, or a training step."""

    name: str | None = Field(None, description="cross_entropy, mse, bce_with_logits or file.py:function.")
    output: Key | None = Field(None, description="Where in the model's output its own loss is.")
    step: str | None = Field(None, description="file.py:function (model, batch) -> loss, or a method's name.")
    expected: float | None = Field(None, gt=0, description="The loss at chance.")
    class_axis: int | None = None

    @model_validator(mode="before")
    @classmethod
    def _by_any_name(cls, loss: Any) -> Any:
        loss = {"name": loss} if isinstance(loss, str) else loss
        if isinstance(loss, dict) and isinstance(name := loss.get("name"), str):
            return {**loss, "name": _LOSSES.get(spelling(name).removesuffix("loss"), name)}
        return loss

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _one_of(self, "name", "output", "step")
        return self


class DataSpec(Strict):
    """A real batch."""

    file: str | None = Field(None, description="A .npz, .npy, .pt or .safetensors file.")
    factory: str | None = Field(None, description="Gives a batch, a DataLoader or a Dataset.")
    args: dict[str, Any] = {}
    inputs: Names | None = Field(None, description="The keys that the model takes.")
    targets: str | None = Field(None, description="The key that holds the targets.")

    @model_validator(mode="before")
    @classmethod
    def _from_text(cls, data: Any) -> Any:
        if isinstance(data, str):
            return {"factory" if ":" in data[2:] else "file": data}
        return data

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        _one_of(self, "file", "factory")
        return self


class OptimizerSpec(Strict):
    """A torch.optim class for --steps. Other keys are its arguments."""

    model_config = ConfigDict(extra="allow")
    name: str = "adam"
    lr: float = Field(1e-3, gt=0)


def _short(form: Any, convert: Any = lambda value: value) -> BeforeValidator:
    """Tells the JSON Schema about a field's short forms."""
    return BeforeValidator(convert, json_schema_input_type=form)


def _rules(init: Any) -> Any:
    return [] if init in (None, "default") else init if isinstance(init, list) else [init]


def _optimizer(optimizer: Any) -> Any:
    return {"name": optimizer} if isinstance(optimizer, str) else optimizer


class Spec(Strict):
    """A model, what to feed it, and how to judge it."""

    model: ModelSpec
    input: InputSpec | None = Field(None, description="The one positional tensor.")
    inputs: dict[str, InputSpec] = Field({}, description="Passed by keyword.")
    data: Annotated[DataSpec | None, _short(str | DataSpec | None)] = None
    batch: Count | None = None
    batch_axis: Literal[0, 1] | None = Field(None, description="1 for models that take (time, batch, ...).")
    seed: Annotated[int, Field(ge=0, lt=2**62)] = 0
    init: Annotated[list[InitRule], _short(str | InitRule | list[str | InitRule], _rules)] = []
    output: Key | None = Field(None, description="An index, key or attribute of what forward returns.")
    loss: Annotated[LossSpec | None, _short(str | LossSpec | None)] = None
    class_prior: Annotated[list[Annotated[float, Field(gt=0)]], Field(min_length=1)] | None = None
    dtype: FloatType | None = Field(None, description="Cast the model and its inputs.")
    autocast: Annotated[Literal["float16", "bfloat16"], BeforeValidator(_dtype)] | None = None
    optimizer: Annotated[OptimizerSpec, _short(str | OptimizerSpec, _optimizer)] = Field(default_factory=OptimizerSpec)
    pythonpath: Names = Field([], description="Folders to import from, relative to the spec.")
    thresholds: Thresholds = Field(default_factory=Thresholds)
    ignore: list[Ignore] = []

    @property
    def is_fed(self) -> bool:
        return bool(self.input or self.inputs or self.data)
