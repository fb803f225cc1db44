"""From YAML to validated data, and from that to a model and a batch."""
