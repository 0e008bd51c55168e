"""The report's figures: what each shows, and how it is drawn as PDF and PNG."""
