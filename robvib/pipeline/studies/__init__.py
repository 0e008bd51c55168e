"""The experiments of the REF-VIB and STF-BNN papers, as jobs for an executor."""
