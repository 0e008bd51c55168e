"""Attacks return candidate images; `robvib.evaluators` verifies and classifies them."""
