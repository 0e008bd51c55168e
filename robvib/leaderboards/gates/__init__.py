"""Pass or fail verdicts for a build: `robvib compare` and `--fail-under`.

`compare` matches the rows of two directories (`matching`), pairs their images (`pairing`), and
estimates the changes (`changes`, `worsened`). `validity` and `attack_strength` find the reasons why
the new numbers prove nothing. `threshold` is `--fail-under`. Both gates describe their verdict as a
`Document`, which `documents` renders and `output_files` writes.
"""
