"""Deployed models: functions from a NumPy batch to scores or labels, which robvib can only query.

`function` wraps one as a module, and `outputs` reads what it returns. `inspection` detects noise
and batch dependence. `model` implements the model protocols, with the gradient sources of a PyTorch
*surrogate* if there is one, and `agreement` measures how closely the surrogate matches.
"""
