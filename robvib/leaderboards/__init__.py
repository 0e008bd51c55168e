"""Tables, plots and documents from stored records. Nothing here runs a model or imports PyTorch.

`analysis` computes the numbers, `tables` and `plots` arrange them, `renderers` turns those into
text, and `publish` writes the files.
"""
