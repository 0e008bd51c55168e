"""Records the ATen operators of one forward pass, for use inside `robvib.models` only.

Eager, TorchScript and exported models all reach PyTorch's dispatcher, so they give the same kind
of trace. `recorder` builds the `OperatorTrace` of `trace`, and labels each tensor with `tags`.
`bounds` derives an output range from a trace.
"""
