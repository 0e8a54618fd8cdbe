"""Helpers that inspect and modify run directories."""

import json

import pytest

import marl.cli
from marl import serialization


def get_digests_and_metrics(run):
    """Return the parts of `run` that a seed determines: the policy digests, and the log without `seconds`."""
    digests = {group: policy.digest() for group, policy in run.policies.items()}
    rows = [{name: value for name, value in row.items() if name != "seconds"} for row in run.metrics]
    return digests, rows


def read_all_files(directory):
    """Return the content of every file below `directory`, by path."""
    return {path: path.read_bytes() for path in directory.rglob("*") if path.is_file()}


def edit_json(path, edit):
    """Rewrite a JSON file after `edit(content)` has changed its content in place."""
    content = json.loads(path.read_bytes())
    edit(content)
    path.write_text(json.dumps(content))


def edit_tensors(path, file_type, edit):
    """Rewrite a safetensors file after `edit(tensors, header)` has changed its content in place."""
    tensors, header = serialization.read_tensors(path, file_type)
    edit(tensors, header)
    serialization.write_tensors(path, file_type, tensors, header)


def run_failing_command(capsys, *arguments):
    """Run a `marl` command that must fail, and return its exit code and the last line of its stderr."""
    with pytest.raises(SystemExit) as exit_info:
        marl.cli.main([str(argument) for argument in arguments])
    return exit_info.value.code, capsys.readouterr().err.splitlines()[-1]
