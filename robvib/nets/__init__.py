"""Networks that map images in [0, 1] to logits. Input normalization is part of the network."""

# Do not rename the modules' classes or instance attributes: they are part of a model's stored key,
# and attribute names are also checkpoint keys.
