"""The JSON format. Its keys are a contract: add to them, and never rename or remove one."""

import json
import math
from dataclasses import asdict
from typing import Any

from initcheck.findings import verdict
lazy from initcheck.record import Layer, Parameter
lazy from initcheck.report.report import Report

SCHEMA = 1


def to_line(data: dict[str, Any]) -> str:
    return json.dumps(data, allow_nan=False) + "\n"


def to_dict(report: Report) -> dict[str, Any]:
    data: dict[str, Any] = {
        "schema": SCHEMA,
        "spec": report.spec,
        "verdict": report.verdict,
        "error": report.error,
        "loss": {"value": None, "expected": None},
        "findings": [asdict(finding) for finding in report.findings],
        "skipped": [{"rule": rule, "reason": reason} for rule, reason in report.skipped.items()],
        "layers": [],
        "parameters": [],
    }
    if model := report.structure:
        record = model.record
        layers = record.start.layers
        data["loss"] = {"value": record.loss.value, "expected": record.loss.expected, "kind": record.loss.kind}
        data["layers"] = [_layer(layer, layers, position in model.on_main) for position, layer in enumerate(layers)]
        data["parameters"] = [_parameter(parameter) for parameter in record.parameters.values()]
        data["batch"] = {"size": record.batch, "source": "real" if record.real_batch else "drawn"}
        data |= {"seed": record.seed, "device": record.device, "judged": model.judged}
        data["steps"] = [{"loss": step.loss, "grad_norms": dict(step.grad_norms)} for step in record.steps]
    if report.seeds:
        data["seeds"] = {
            "verdicts": {str(seed): verdict(findings) for seed, findings in report.seeds},
            "findings": [
                {"rule": rule, "severity": severity, "count": len(seeds), "seeds": seeds}
                for rule, severity, seeds in report.frequencies()
            ],
        }
    return strict(data)


def _layer(layer: Layer, layers: tuple[Layer, ...], main: bool) -> dict[str, Any]:
    profile = layer.profile
    data = {
        "name": layer.name,
        "kind": layer.kind,
        "mean": layer.mean,
        "std": layer.std,
        "grad_norm": layer.grad_norm,
        "skew": profile.skew,
        "kurtosis": profile.kurtosis,
        "zeros": profile.zeros,
        "saturated": profile.saturated,
        "signal": layer.signal,
        "shape": layer.shape,
        "dtype": layer.dtype,
        "main_path": main,
    }
    if layer.role == "activation":
        data["activation"] = layer.traits.activation
        if len(layer.parents) == 1 and not layer.bent:
            data |= {"mean_before": layers[layer.parents[0]].mean, "std_before": layers[layer.parents[0]].std}
    return data


def _parameter(parameter: Parameter) -> dict[str, Any]:
    return {
        "name": parameter.name,
        "mean": parameter.mean,
        "std": parameter.std,
        "grad_norm": parameter.grad_norm,
        "kurtosis": parameter.kurtosis,
        "outlier": parameter.outlier,
        "shape": parameter.shape,
        "trainable": parameter.trainable,
        "pretrained": parameter.pretrained,
    }


def strict(value: Any) -> Any:
    """JSON has no NaN or Inf, so they become null."""
    if isinstance(value, float):
        return float(value) if math.isfinite(value) else None
    if isinstance(value, dict):
        return {key: strict(part) for key, part in value.items()}
    return [strict(part) for part in value] if isinstance(value, list | tuple) else value
