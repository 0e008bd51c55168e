"""Model loaders: each turns a `--defense` specification into a `ModelEntry`."""
