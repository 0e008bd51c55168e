"""The table model, and the builders that arrange the analysis in rows and columns."""
