"""What each command does. `cli.py` only declares their flags, and imports these when one runs."""
