"""Initialization schemes: their formulas, their advice, and applying them to a model."""
