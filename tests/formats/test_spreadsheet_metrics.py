"""`metrics.csv` stays readable after a spreadsheet has saved it, unless its numbers have become ambiguous."""

import pytest

from marl import UsageError
from marl.training.runs.metrics_csv import read_metrics, write_metrics

RECORDS = [{"frames": 1000, "équipe/return": -1.5}, {"frames": 2_000_000, "équipe/return": 2e-05, "loss": 3}]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffframes,équipe/return,loss\r\n1000,-1.5,\r\n2E+06,2.00E-05,3",
        "frames;équipe/return;loss\n1000;-1,5;\n2000000;0,00002;3\n",
        "frames\téquipe/return\tloss\n1000\t-1.5\t\n2000000\t2e-05\t3\n",
        'My run,,\n\n"Frames", "équipe/return", "loss",\n2000000.0, 2e-05, 3,\n,,,\n1000, -1.5,,\n\n',
        "loss,frames,équipe/return,Remarks\n,1000,\N{MINUS SIGN}1.5,too low\n3,2000000,2e-05,\n",
    ],
)
def test_metrics_resaved_by_a_spreadsheet_are_read_unchanged(text, tmp_path):
    path = tmp_path / "metrics.csv"
    write_metrics(path, RECORDS)
    assert read_metrics(path) == RECORDS
    path.write_bytes(text.encode())
    assert read_metrics(path) == RECORDS


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("frames;loss\n1.000;2\n", "line 2: 'frames' is '1.000'"),
        ('frames,loss\n8,"1,250"\n', "line 2: 'loss' is '1,250'"),
        ("frames;loss\n8;0,5\n9;1.250\n", "both . and ,"),
        ("frames,loss\n8,1\n8,2\n", "line 3: an earlier row"),
        ("frames,loss\n8,1\nmean,1\n", "line 3: 'frames' is 'mean'"),
        ("frames,loss\n8,1,5\n", "line 2: it has 3 cells"),
        ("frames,loss,loss\n8,1,5\n", "two columns 'loss'"),
    ],
)
def test_ambiguous_metrics_raise_usage_error(text, message, tmp_path):
    path = tmp_path / "metrics.csv"
    path.write_text(text)
    with pytest.raises(UsageError, match=rf"metrics\.csv.*{message}"):
        read_metrics(path)
