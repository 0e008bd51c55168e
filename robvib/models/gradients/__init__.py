"""Recovers gradients from models that mask them (Athalye et al., 2018, "Obfuscated Gradients").

`analysis` is the entry point. It traces the model, finds the logits behind any output head
(`logits`, `heads`), and lists `sources`: autograd itself, and replays of the trace with an altered
backward pass (`bpda`).
"""
