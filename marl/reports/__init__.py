"""Reports of tournaments and studies.

`tournament.records` and `study.records` each build one list of the records defined in `marl.reports.records`. Four
writers turn such a list into output: `terminal_writer`, `html_writer`, `csv_writer` and `latex_writer`.
"""
