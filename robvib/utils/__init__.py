"""Utilities for all layers: errors, files, devices, seeds, progress and the registry."""
