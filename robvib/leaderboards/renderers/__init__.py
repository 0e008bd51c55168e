"""Tables and figures as CSV, terminal text, Markdown, LaTeX and HTML. Each escapes users' text."""
