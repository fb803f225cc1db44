"""The rules: a record in, findings out. Each has its own file, and its manual in its docstring."""

from importlib import import_module

from initcheck.rules.base import Rule

# Causes before symptoms: a finding can be explained only by one that comes earlier.
_ORDER = """
    uninitialized lost_checkpoint broken_tie identical_shards replicas_differ unregistered_parameter
    batchnorm_statistics sample_leak symmetry tied_embedding norm_gain weight_mean weight_outliers
    recurrent_gain weight_scale input_scale squashed_logits scheme_mismatch cloned_layers repeated_block
    forget_gate active_adapter no_nonlinearity drowned_term dead_relu saturation activation_mean activation_jump
    activation_drift attention_saturated signal_lost token_collapse dtype_range non_finite class_prior initial_loss
    zero_gradient gradient_flow gradient_band unstable_steps baseline_drift nothing_judged
"""
_rules: list[Rule] = [getattr(import_module(f"{__name__}.{name}"), name) for name in _ORDER.split()]
RULES = {rule.name: rule for rule in _rules}
