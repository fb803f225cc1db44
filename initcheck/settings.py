"""What a user can tell the rules: thresholds and ignores."""

from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationInfo, field_validator


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, defer_build=True)

    @field_validator("*", mode="before")
    @classmethod
    def _no_truth_for_a_number(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, bool) and cls.model_fields[str(info.field_name)].annotation not in (
            bool,
            bool | None,
            Any,
        ):
            raise ValueError("should not be true or false")
        return value


def _listed(value: Any) -> Any:
    values = value if isinstance(value, list | tuple) else [value]
    return [str(item) if type(item) is int else item for item in values]


# One name or several. A bare number is a name too: that is what nn.Sequential calls its layers.
Names = Annotated[list[str], BeforeValidator(_listed, json_schema_input_type=str | int | list[str | int])]


class Thresholds(Strict):
    """The limits that the rules apply."""

    activation_jump: float = Field(10, gt=1, description="Activation std, one layer to the next: fail.")
    activation_band: float = Field(2, gt=1, description="Activation std over depth: warn.")
    activation_drift: float = Field(100, gt=1, description="Activation std over depth: fail.")
    gradient_flow: float = Field(100, gt=1, description="Gradient, first layer against last: fail.")
    gradient_band: float = Field(5, gt=1, description="Gradient among comparable layers: warn.")
    initial_loss: float = Field(5, gt=1, description="Initial loss against chance: fail.")
    initial_loss_warning: float = Field(2, gt=1, description="Initial loss against chance: warn.")
    dead_relu: float = Field(0.8, gt=0, le=1, description="Share of zeros after a ReLU: fail.")
    activation_mean: float = Field(2, gt=0, description="A pre-activation's mean, in stds: warn.")
    saturation: float = Field(0.3, gt=0, le=1, description="Share of saturated values: flagged.")
    symmetry: float = Field(0.25, gt=0, le=1, description="Share of units that repeat another: flagged.")
    signal: float = Field(1e-3, gt=0, lt=1, description="Share of the output that follows the input: fail.")
    attention: float = Field(0.8, gt=0, le=1, description="Attention's mean top probability: fail.")
    parameter_growth: float = Field(10, gt=1, description="Growth of a parameter's norm in --steps: fail.")


class Ignore(Strict):
    """A finding that is known and accepted."""

    rule: str
    layers: Names = Field(["*"], description="Globs on module or parameter names.")
    reason: str = Field(min_length=1)
