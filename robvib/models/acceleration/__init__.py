"""Optional optimizations of the copies that attacks run on. Each logs why it was not used.

`precision` selects a copy for a threat model, `conversion` builds and checks the copies with
`transforms`, and `execution` holds the options of one forward pass and the CUDA graph check.
"""
