"""The table in LaTeX, with booktabs."""

import re
import unicodedata
from collections.abc import Iterator
from itertools import accumulate, chain, count

from fl_experiments.records.report import notes
from fl_experiments.records.report.caveats import caveats
from fl_experiments.records.report.grids import Grid, details, has_details, overview, printable
from fl_experiments.records.report.ownership import SIGNATURE
from fl_experiments.records.report.table import ResultsTable

MOST_CONDITIONS = 5
MOST_LINES = 40
"""Beyond these, a table goes on in another, so that it fits a page."""

# LaTeX empties \@nodocument at \begin{document}, so the file can tell whether another has read it in.
OPENING = rf"""% {SIGNATURE}. Compile it as it is, or \input it after \usepackage{{booktabs}}.
\expandafter\ifx\csname @nodocument\endcsname\relax \def\flreportend{{}}\else
  \documentclass{{article}}\usepackage{{booktabs,graphicx}}\usepackage[margin=2cm]{{geometry}}
  \def\flreportend{{\end{{document}}}}\begin{{document}}
\fi
% With graphicx, a table that is too wide shrinks to the line.
\ifdefined\resizebox \def\flreportfit#1{{\resizebox{{\ifdim\width>\linewidth\linewidth\else\width\fi}}{{!}}{{#1}}}}
\else \def\flreportfit#1{{#1}}\fi
"""
SYMBOLS = {letter: f"\\{letter}" for letter in "#%&_"} | {
    "{": r"$\{$",
    "}": r"$\}$",
    "$": r"{\char36}",
    "\\": r"$\backslash$",
    "~": r"$\sim$",
    "^": r"\^{}",
    "<": "$<$",
    ">": "$>$",
    "|": "$|$",
    '"': r"\texttt{\char34}",
    "`": r"\`{}",
    "[": "{[}",  # A line that began with [ or * would give an option to the \\ before it.
    "]": "{]}",
    "*": "{*}",
    "±": r"$\pm$",
    "†": r"$^\dagger$",
    "‡": r"$^\ddagger$",
    "ß": r"{\ss}",
    "ø": r"{\o}",
    "≤": r"$\leq$",
    "≥": r"$\geq$",
    "²": "$^2$",
    "×": r"$\times$",
    "–": r"\textendash{}",
    "µ": r"$\mu$",
}
_GREEK = (
    "alpha beta gamma delta varepsilon zeta eta theta iota kappa lambda mu nu xi pi rho sigma tau upsilon varphi chi "
    "psi omega Gamma Delta Theta Lambda Xi Pi Sigma Phi Psi Omega"
)
SYMBOLS |= {
    letter: f"$\\{name}$" for letter, name in zip("αβγδεζηθικλμνξπρστυφχψωΓΔΘΛΞΠΣΦΨΩ", _GREEK.split(), strict=True)
}
ACCENTS = dict(zip("\u0300\u0301\u0302\u0303\u0307\u0308\u030a\u030c\u0327", "`'^~.\"rvc", strict=True))


def latex_text(table: ResultsTable, name: str) -> str:
    """The scores and the details as floats, with all that qualifies them. Advice to the author is in comments.

    The floats have the labels `tab:NAME`, `tab:NAME:2` and so on, with a hyphen for what a label cannot hold.
    """
    label = "tab:" + re.sub("[^A-Za-z0-9_.]+", "-", name)
    labels = chain([label], (f"{label}:{number}" for number in count(2)))
    lines = [OPENING]
    remarks = notes.explanations(table, "Bold", with_tests=False)
    for caveat in caveats(table):
        if caveat.fact:
            remarks.append(caveat.fact)
        if caveat.advice:
            lines.append(f"% Warning: {ascii(printable(str(caveat)))[1:-1]}")  # without the quotes that ascii() adds

    caption = notes.caption(table)
    for start in range(0, len(table.columns), MOST_CONDITIONS):
        lines += _floats(overview(table, table.columns[start : start + MOST_CONDITIONS]), caption, remarks, labels)
    if has_details(table):
        test_notes = list(notes.test_notes(table))
        lines += _floats(details(table, with_scores=False), _details_caption(table), test_notes, labels)
    if not table.columns:
        lines.append(escape(caption))
    return "\n".join([*lines, r"\flreportend", ""])


def _details_caption(table: ResultsTable) -> str:
    parts = []
    if table.layout.tuned:
        parts.append("tuned values")
    if any(cell.difference.seeds for cell in table.cells):
        parts.append("differences from the baseline")
    return (" and ".join(parts) or "time to the target").capitalize() + "."


def escape(text: str) -> str:
    """Text that LaTeX sets as it reads, in its default fonts. A letter that those lack becomes its code, as U+4E2D."""
    return re.sub("-(?=-)", "-{}", "".join(map(_letter, printable(text))))


def _letter(letter: str) -> str:
    if letter in SYMBOLS or letter.isascii():
        return SYMBOLS.get(letter, letter)
    parts = unicodedata.normalize("NFD", letter)
    if len(parts) == 2 and parts[0].isascii() and parts[0].isalpha() and parts[1] in ACCENTS:
        return f"\\{ACCENTS[parts[1]]}{{{parts[0]}}}"
    return f"(U+{ord(letter):04X})"


def _upper_headings(grid: Grid) -> Iterator[str]:
    if grid.spans:
        yield " & ".join(rf"\multicolumn{{{width}}}{{c}}{{{escape(text)}}}" for text, width in grid.spans) + r" \\"
        ends = accumulate(width for _, width in grid.spans)
        spans = zip(grid.spans, ends, strict=True)
        yield "".join(rf"\cmidrule(lr){{{end - width + 1}-{end}}}" for (text, width), end in spans if text)


def _floats(grid: Grid, caption: str, remarks: list[str], labels: Iterator[str]) -> Iterator[str]:
    def number(text: str, is_best: bool) -> str:
        text = "--" if text == "-" else re.sub(r"(?<!e)-(?=\d)", "$-$", escape(text))
        return rf"\textbf{{{text}}}" if is_best else text

    for start in range(0, len(grid.rows), MOST_LINES):
        alignment = "l" * grid.labels + "c" * (len(grid.headings) - grid.labels)
        yield from ("", r"\begin{table}[htbp]", r"\centering")
        yield rf"\caption{{{escape(caption)}}}\label{{{next(labels)}}}\smallskip"
        yield from (rf"\flreportfit{{\begin{{tabular}}{{{alignment}}}", r"\toprule")
        yield from _upper_headings(grid)
        yield from (" & ".join(map(escape, grid.headings)) + r" \\", r"\midrule")
        for row in grid.rows[start : start + MOST_LINES]:
            entries = [escape(entry.text) for entry in row[: grid.labels]]
            yield " & ".join([*entries, *(number(*entry) for entry in row[grid.labels :])]) + r" \\"
        yield from (r"\bottomrule", r"\end{tabular}}")
        if remarks:
            yield r"\par\smallskip{\footnotesize\raggedright"
            yield from map(escape, remarks)
            yield r"\par}"
        yield r"\end{table}"
        if len(grid.rows) > MOST_LINES:
            yield r"\clearpage"
