"""The evaluated model: it verifies attack results, and provides the copies that attacks search.

Read the package in this order:

1. `protocols`: the interfaces, `Model` (queries) and `DifferentiableModel` (also gradients).
2. `evaluated`: their implementation for an `nn.Module`. `open_model` prepares the user's module
   (`eval_mode`, `batch_size`, `state`, `outputs`) and returns an `EvaluatedModel`.
3. `batched`: `BatchedModel` runs one module in one precision. It chooses batch sizes, retries when
   memory runs out, and counts passes. `EvaluatedModel.reference_model` runs the user's weights in
   strict float32, and only its outputs decide whether an attack succeeded. It may pad a batch, and
   it returns the logarithm of probabilities.

Two optional layers give attacks other `BatchedModel`s. A step of either that fails on a model is
logged and skipped (`optimizations`):

- `acceleration` makes faster copies, and selects the fastest that is precise enough for an `eps`.
- `gradients` recovers gradients that the model masks, by replaying a trace from `tracing`.

`deployed` implements the same interfaces for a function on NumPy arrays, with the gradient sources
of its PyTorch surrogate.

The other modules are independent: `margins` (the attack loss), `deterministic` (disables noise),
`diagnostics` (model checks), `classes` (class order), `constants`, `export` and `art`.

A model's stored key includes the class and attribute names of each wrapper in
`EvaluatedModel.adapted_module`. Renaming one, such as `_Part.route`, would orphan stored results.
"""
