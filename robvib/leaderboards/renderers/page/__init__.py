"""`report.html`. These modules prepare the data that `templates/report.*` display."""
