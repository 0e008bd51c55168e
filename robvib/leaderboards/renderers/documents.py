"""The files that only `report` adds: Markdown, LaTeX, BibTeX and the figures."""

from robvib.leaderboards.renderers.bibtex import render_bibtex
from robvib.leaderboards.renderers.latex_documents import render_latex_article, render_latex_tables
from robvib.leaderboards.renderers.markdown import render_markdown
from robvib.leaderboards.renderers.section import Section
from robvib.leaderboards.renderers.summary import Summary
from robvib.utils.manifest import FIGURES_DIRECTORY


def render_documents(sections: list[Section], summary: Summary) -> dict[str, bytes]:
    """Each file's content, by its path relative to the output directory."""
    references = render_bibtex([section.leaderboard for section in sections])
    files = {}
    for figure in (figure for section in sections for figure in section.figures.all):
        for extension, content in figure.files.items():
            files[f"{FIGURES_DIRECTORY}/{figure.stem}.{extension}"] = content
    texts = {
        "report.md": render_markdown(sections, summary),
        "tables.tex": render_latex_tables(sections),
        "report.tex": render_latex_article(sections, bool(references)),
        "report.bib": references,
    }
    return files | {name: text.encode() for name, text in texts.items()}
