"""Escaping of any text as ASCII that pdflatex typesets without further packages or fonts."""

# ruff: noqa: RUF001
import re
import unicodedata
from functools import cache

lazy from matplotlib.font_manager import findfont
lazy from matplotlib.ft2font import FT2Font

# LaTeX's commands for these are their Unicode names. Other Greek letters look like Latin ones.
GREEK = {
    letter: unicodedata.name(letter).split()[-1].lower().replace("lamda", "lambda")
    for letter in "αβγδεζηθικλμνξπρστυφχψω"
}
GREEK |= {letter.upper(): GREEK[letter].title() for letter in "γδθλξπσυφψω"}
MATH = GREEK | {"±": "pm", "×": "times", "∞": "infty", "≤": "leq", "≥": "geq", "→": "rightarrow"}
LETTERS = {"ß": "ss", "æ": "ae", "Æ": "AE", "ø": "o", "Ø": "O", "ł": "l", "Ł": "L", "ı": "i"}
SYMBOLS = (
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}", "–": "--", "—": "---"}
    | {"†": r"\dag{}"}
    # At the start of a row, these would be parsed as arguments of the preceding line break.
    | {"[": "{[}", "]": "{]}", "*": "{*}"}
    | {character: f"$\\{name}$" for character, name in MATH.items()}
    | {character: f"{{\\{name}}}" for character, name in LETTERS.items()}
)
# Unicode's combining accents, and LaTeX's command for each.
COMBINING = "\u0300\u0301\u0302\u0303\u0304\u0306\u0307\u0308\u030a\u030b\u030c\u0327"
ACCENTS = dict(zip(COMBINING, "`'^~=u.\"rHvc", strict=True))
NOTATION = {"Linf": r"\ell_\infty", "L2": r"\ell_2", "L1": r"\ell_1", "eps": r"\varepsilon"}


def measure_text(text: str) -> float:
    """The width of `text` in points, in the standard font at 10 pt."""
    return sum(map(_measure_character, text))


@cache
def _measure_character(character: str) -> float:
    if not (character.isascii() and character.isprintable()):
        # A character that the fonts lack is typeset as its code point.
        return 55 if "U+" in _escape_character(character) else 7.8
    font = FT2Font(findfont("cmr10"))
    font.set_size(10, 72)
    return font.load_char(ord(character)).linearHoriAdvance / 2**16


def typeset_prose(text: str) -> str:
    """`escape_text` for captions and headers: also typesets norms and `eps` as math symbols."""
    latex = re.sub(r"(?<!\S)(Linf|L2|L1) eps (?=\d)", r"\1 eps=", escape_text(text))
    latex = re.sub(r"(?<!\S)eps=(\d+(?:[./]\d+)*)(?![\de])", r"$\\varepsilon=\1$", latex)
    return re.sub(r"(?<!\S)(Linf|L2|L1|eps)(?![\w=\\-])", lambda m: f"${NOTATION[m[1]]}$", latex)


def escape_text(text: str) -> str:
    """`text` as LaTeX source that prints it literally."""
    return "".join(map(_escape_character, unicodedata.normalize("NFC", text)))


def _escape_character(character: str) -> str:
    if character in SYMBOLS:
        return SYMBOLS[character]
    if character.isspace():
        return " "
    if character.isascii() and character.isprintable():
        return character
    decomposed = unicodedata.normalize("NFKD", character)
    base, accent = decomposed[0], decomposed[1:]
    if base.isascii() and base.isalpha() and accent in ACCENTS:
        return f"\\{ACCENTS[accent]}{{{base}}}"
    if decomposed != character and all(each.isascii() or each in SYMBOLS for each in decomposed):
        return escape_text(decomposed)
    # The standard fonts lack this character. Its code point still distinguishes two names.
    return f"{{[}}U+{ord(character):04X}{{]}}"
