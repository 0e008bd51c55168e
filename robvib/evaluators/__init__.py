"""Evaluators run attacks and metrics on one model and test set, and return records."""
