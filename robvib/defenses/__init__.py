"""Fit/predict defenses. Each registered one is also importable from `robvib` by its class name."""
