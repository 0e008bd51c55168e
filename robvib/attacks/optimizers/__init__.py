"""Gradient descent on one batch: the problem, the update rules and their hyperparameters."""
