"""The four writers of report records."""

import pytest

from marl.reports.csv_writer import write_csv_files
from marl.reports.html_writer import format_html
from marl.reports.latex_writer import escape_latex, write_latex_files
from marl.reports.number_format import RATE_FORMAT, NumberFormat
from marl.reports.records import DataTable, Heading, Paragraph, TextTable
from marl.reports.terminal_writer import format_text
from tests.support.reports import SPECIAL_NAMES, ParsedHTML

RECORDS = [
    Paragraph("overview"),
    Paragraph("caveat", style="note", details="traceback"),
    Heading("section", level=2),
    Paragraph("explanation", style="help"),
    TextTable(
        "means", header=["", "mean", "rate"], rows=[["a_b", "-1.5", "50%"], ["队伍", "-", "7%"]], latex_path="t.tex"
    ),
    Paragraph("terminal only", in_html=False),
    Paragraph("html only", in_terminal=False),
    DataTable("data", [{"name": "=1+1", "mean": -1 / 3, "low": -float("inf")}]),
    DataTable("empty", []),
]


def test_terminal_writer_aligns_tables_and_omits_html_records():
    assert format_text(RECORDS).splitlines() == [
        "overview",
        "caveat",
        "",
        "means",
        "        mean  rate",
        "  a_b   -1.5   50%",
        "  队伍     -    7%",
        "",
        "terminal only",
    ]


def test_terminal_writer_keeps_markup_as_text_and_never_wraps(monkeypatch):
    monkeypatch.setenv("COLUMNS", "20")
    monkeypatch.setenv("FORCE_COLOR", "1")
    names = [*SPECIAL_NAMES, ":smile: [/]", "long " * 100 + "name"]
    table = TextTable("\x1b[2J", header=["", "x"], rows=[[name, "1"] for name in [*names, "\x1b[2J\n"]])
    text = format_text([table, Paragraph("\x1b[2J")])
    assert all(name in text for name in names)
    assert text.count(r"\x1b[2J") == 3
    assert text.replace("\n", "").isprintable()


def test_html_writer_omits_terminal_and_csv_records():
    text_nodes = set(ParsedHTML(format_html("title", RECORDS)).text)
    assert {"title", "overview", "caveat", "traceback", "section", "explanation", "a_b", "html only"} <= text_nodes
    assert not {"terminal only", "=1+1"} & text_nodes


def test_csv_writer_rounds_floats_and_escapes_formulas(tmp_path):
    write_csv_files(RECORDS, tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["data.csv"]
    assert (tmp_path / "data.csv").read_text().splitlines() == ["name,mean,low", "'=1+1,-0.3333333,"]


def test_latex_writer_escapes_names_and_typesets_numbers(tmp_path):
    write_latex_files(RECORDS, tmp_path)
    assert (tmp_path / "t.tex").read_text("utf-8").splitlines()[1:] == [
        r"\begin{tabular}{lrr}",
        r"\toprule",
        r" & mean & rate \\",
        r"\midrule",
        r"a\_b & $-$1.5 & 50\% \\",
        r"队伍 & -- & 7\% \\",
        r"\bottomrule",
        r"\end{tabular}",
    ]


def test_escape_latex_escapes_special_characters():
    assert escape_latex("*a_b & 5% #{~} --x") == r"{*}a\_b \& 5\% \#\{\textasciitilde{}\} -{}-x"


@pytest.mark.parametrize(
    ("number_format", "interval", "expected"),
    [
        (RATE_FORMAT, (0.5, -0.2, 1.3), "50% (0% to 100%)"),
        (NumberFormat.from_magnitude(12.0), (-0.01, -1234.56, 3), "0.0 (-1,234.6 to 3.0)"),
        (NumberFormat.from_magnitude(0.0), (1, -float("inf"), float("inf")), "1.00"),
        (RATE_FORMAT, (float("nan"),) * 3, "-"),
    ],
)
def test_interval_format(number_format, interval, expected):
    assert number_format.format_interval(*interval) == expected
