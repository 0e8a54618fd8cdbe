"""Runs each tutorial in a fresh kernel and rewrites its outputs. A notebook that fails is left as it was.

python tutorials/run.py [NOTEBOOK ...]
"""

import argparse
import os
import sys
import time
from pathlib import Path

from marl.optional_dependencies import get_install_command

try:
    import nbformat
    from nbclient import NotebookClient
    from nbclient.exceptions import CellExecutionError
except ModuleNotFoundError as error:
    sys.exit(f"The tutorials need the package {error.name}. Run: {get_install_command('tutorials')}")

NOTEBOOKS = sorted(Path(__file__).parent.glob("*.ipynb"))


def rerun_notebook(path):
    notebook = nbformat.read(path, as_version=4)
    # Saved outputs are always those of the full budget.
    environment = os.environ | {"MARL_TUTORIAL_BUDGET": "1"}
    client = NotebookClient(notebook, record_timing=False, coalesce_streams=True)
    client.execute(env=environment)
    nbformat.write(notebook, path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("notebooks", nargs="*", type=Path, default=NOTEBOOKS)
    failed = []
    for path in parser.parse_args().notebooks:
        start_time = time.monotonic()
        try:
            rerun_notebook(path)
        except CellExecutionError as error:
            failed.append(path.name)
            print(error, file=sys.stderr)
        print(f"{path.name}: {time.monotonic() - start_time:.0f} s", flush=True)
    sys.exit(f"Failed: {', '.join(failed)}" if failed else 0)
