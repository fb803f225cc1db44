"""One renderer a format, all from the same findings."""
