"""A model's weights by group: what each has now and what it should have."""

from collections import defaultdict
from statistics import median
from typing import Any

from initcheck.repair.recipe import Recipe
from initcheck.rules import remedy
from initcheck.structure import role_of


def weight_groups(recipe: Recipe) -> list[dict[str, Any]]:
    model, repaired = recipe.before.structure, recipe.after.structure
    assert model is not None
    assert repaired is not None
    groups = defaultdict(list)
    tables = [p for p in model.parameters.values() if p.use.job == "embedding"]
    for weight in (*tables, *model.matrices):
        usual, reason = remedy.conventional(model, weight)
        reason = "pretrained" if weight.pretrained else reason if weight.trainable else "frozen"
        rule, change = recipe.choices.get(weight.name, usual), weight.name in recipe.choices
        if reason in ("pretrained", "frozen") and not change:
            rule, std = {"scheme": "as it is"}, None
        else:
            std = repaired.parameters[weight.name].std if change else remedy.conventional_std(model, weight)
        groups[role_of(weight.name), weight.use.fan_in, weight.use.fan_out, reason, rule["scheme"], change].append(
            (weight, rule, std)
        )
    return [
        {
            "name": _name(role, [weight.name for weight, _, _ in members]),
            "parameters": [weight.name for weight, _, _ in members],
            "reason": reason,
            "std_now": median(weight.std for weight, _, _ in members),
            "init": members[0][1],
            "std": members[0][2] and median(std or 0 for _, _, std in members),
            "change": change,
        }
        for (role, _, _, reason, _, change), members in groups.items()
    ]


def _name(role: str, names: list[str]) -> str:
    if len(names) == 1:
        return names[0]
    return f"{names[0]} to {names[-1]}" if role.count(".") == 1 and role.startswith("#") else role.replace("#", "*")
