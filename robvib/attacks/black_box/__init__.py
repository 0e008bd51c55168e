"""Algorithms that need only a model's outputs: random searches, and a trained surrogate."""
