"""The command `robvib submit`, which writes a RobustBench entry. Nothing is uploaded.

`command` applies RobustBench's rules (`eligibility`), evaluates the model, builds the `entry` and
writes its `files`. `dry_run` evaluates a few images instead, and `duration` predicts the real run's
time. `corruptions` has the table and the metric that only those leaderboards need.
"""
