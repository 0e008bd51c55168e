"""`tables.tex`, and `report.tex`: an article that includes those tables and the figures."""

from robvib.leaderboards.plots.figures import RenderedFigure
from robvib.leaderboards.renderers.latex_tables import render_floats
from robvib.leaderboards.renderers.latex_text import escape_text, typeset_prose
from robvib.leaderboards.renderers.section import Section
from robvib.utils.manifest import FIGURES_DIRECTORY

# LaTeX fails when too many floats are pending.
MAX_PENDING_FLOATS = 16
PREAMBLE = r"""\documentclass[twocolumn]{article}
\usepackage{booktabs,graphicx}
\begin{document}
\input{tables.tex}"""
BIBLIOGRAPHY = r"\clearpage\nocite{*}\bibliographystyle{plain}\bibliography{report}"


def render_latex_tables(sections: list[Section]) -> str:
    blocks = ["% Needs the booktabs package."]
    for section in sections:
        subject = section.leaderboard.title
        floats = [each for table in section.paper_tables for each in render_floats(table, subject)]
        blocks.append(rf"{{\sloppy {typeset_prose(section.description)}\par}}")
        blocks += _insert_page_breaks(floats) + [r"\clearpage"] * (section is not sections[-1])
    return "\n\n".join(blocks) + "\n"


def render_latex_article(sections: list[Section], has_references: bool) -> str:
    floats = [_render_figure(figure) for section in sections for figure in section.figures.all]
    blocks = [PREAMBLE, *_insert_page_breaks(floats), *[BIBLIOGRAPHY] * has_references]
    return "\n\n".join([*blocks, r"\end{document}"]) + "\n"


def _insert_page_breaks(floats: list[str]) -> list[str]:
    return [f + "\n\\clearpage" * (n % MAX_PENDING_FLOATS == 0) for n, f in enumerate(floats, 1)]


def _render_figure(figure: RenderedFigure) -> str:
    caption = typeset_prose(f": {figure.title}. {figure.caption}".rstrip())
    return rf"""\begin{{figure}}[tp]
\includegraphics[width=\columnwidth]{{{FIGURES_DIRECTORY}/{figure.stem}.pdf}}
\caption{{{escape_text(figure.subject)}{caption}}}
\label{{fig:{figure.stem}}}
\end{{figure}}"""
