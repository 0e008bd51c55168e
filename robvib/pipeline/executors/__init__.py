"""Runs jobs in this process, in worker processes or on Slurm.

An executor's `run_jobs` yields each job's failure messages. A failed job stops no other. Closing
the generator stops the running jobs, and waits until they have saved their state.
"""
