"""Rewriting a report keeps the files that the user has edited or added."""

from marl.reports.output_directory import ManagedOutput
from tests.support.run_directories import read_all_files


def test_edited_and_added_files_are_backed_up(tmp_path):
    output = ManagedOutput("report", r"\w+\.csv|task-[^/]*/curves\.pdf")

    def write_report(*names):
        output.check_directory(tmp_path)
        with output.replace_files(tmp_path):
            for name in names:
                (tmp_path / name).write_text("generated")

    write_report("edited.csv", "unchanged.csv", "obsolete.csv")
    (tmp_path / "edited.csv").write_text("edited")
    (tmp_path / "task-mine").mkdir()
    (tmp_path / "task-mine/curves.pdf").write_text("added")
    for _ in range(2):
        write_report("edited.csv", "unchanged.csv")
    actual = {path.relative_to(tmp_path).as_posix(): content for path, content in read_all_files(tmp_path).items()}
    del actual[".marl-report"]
    assert actual == {
        "edited.csv": b"generated",
        "unchanged.csv": b"generated",
        "report.backup-1/edited.csv": b"edited",
        "report.backup-1/task-mine/curves.pdf": b"added",
    }
