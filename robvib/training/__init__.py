"""The training loop of all defenses, and helpers for their losses."""
