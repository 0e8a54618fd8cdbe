"""The on-disk cache of episode results: `games/TASK_KEY/PAIRING_KEY.safetensors`.

Both keys are digests. Changing any input of a digest invalidates users' cached results.
"""

import hashlib
import inspect
import json
import logging
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from marl import atomic_io, serialization, validation
from marl.arena.batched_evaluation import BatchedEvaluator, evaluation_from_tensors, evaluation_to_tensors
from marl.arena.entrants import Lineup
from marl.envs.task import Task
from marl.errors import UsageError
from marl.identity import compute_identity
from marl.training.evaluation import Evaluation
from marl.training.runs.settings import normalize_names

log = logging.getLogger("marl")

CACHE_DIRECTORY = "games"
FILE_TYPE = "games"


def compute_pairing_key(pairing: Lineup) -> str:
    """Return a key that depends on the team of each group, and not on the names of the entrants."""
    return _compute_digest({group: team.key for group, team in pairing.items()})


class ResultCache:
    """The cached results in `output_directory` for the task, episode count and seed of `evaluator`."""

    def __init__(self, output_directory: Path, evaluator: BatchedEvaluator, groups: list[str]) -> None:
        if output_directory.is_file():
            raise UsageError(f"{output_directory} is a file. Pass a directory as out.")
        task = evaluator.task
        cache_directory = output_directory / CACHE_DIRECTORY
        self._groups = groups
        self._metadata = {"task": task.to_json(), "episodes": evaluator.episodes, "seed": evaluator.seed}
        # The probe detects a different random generator, and most changes to the libraries that the task uses.
        probe_values = [tensor.round(decimals=3).tolist() for tensor in evaluator.run_probe(evaluator.block_size)]
        code_digests = {key: identity["digest"] for key, identity in task.compute_identities().items()}
        if heuristic := task.get_user_heuristic():
            code_digests["scripted"] = compute_identity(heuristic).digest

        if task.name.startswith("vmas/") and not code_digests:
            self._directory = cache_directory / _compute_legacy_key(self._metadata, task, probe_values)
        else:
            self._directory = cache_directory / _compute_digest([self._metadata, code_digests, probe_values])
            if not self._directory.exists():
                legacy_directory = _find_legacy_directory(output_directory, task, self._metadata, probe_values)
                if legacy_directory is not None:
                    # The new key includes the code identity, so a later edit of the code invalidates these results.
                    with atomic_io.wrap_write_errors(legacy_directory):
                        legacy_directory.rename(self._directory)
            self._metadata["code"] = code_digests
        validation.check_tree_within(self._directory, output_directory)
        with atomic_io.wrap_write_errors(self._directory):
            self._directory.mkdir(parents=True, exist_ok=True)

    def read(self, pairing: Lineup) -> Evaluation | None:
        """Return the cached result of `pairing`, or `None` if it is missing or its file is corrupt."""
        path = self._get_path(pairing)
        if path is None or not path.exists():
            return None
        episodes = self._metadata["episodes"]
        try:
            with serialization.wrap_read_errors(path, FILE_TYPE):
                tensors, _ = serialization.read_tensors(path, FILE_TYPE)
                if any(len(tensor) != episodes for tensor in tensors.values()):
                    raise ValueError(f"its number of episodes is not {episodes}")
                return evaluation_from_tensors(tensors, self._groups)
        except UsageError as error:
            log.warning("%s That pairing is played again.", error)
            return None

    def write(self, pairing: Lineup, evaluation: Evaluation) -> None:
        """Save the result of `pairing`, if all its teams are cacheable."""
        path = self._get_path(pairing)
        if path is not None:
            metadata = self._metadata | {"teams": {group: pairing[group].key for group in self._groups}}
            serialization.write_tensors(path, FILE_TYPE, evaluation_to_tensors(evaluation), metadata)

    def _get_path(self, pairing: Lineup) -> Path | None:
        if not all(team.is_cacheable for team in pairing.values()):
            return None
        return self._directory / f"{compute_pairing_key(pairing)}.safetensors"


def _find_legacy_directory(
    output_directory: Path, task: Task, metadata: dict[str, Any], probe_values: list[Any]
) -> Path | None:
    """Return the directory in which the first release, which had no code identity, cached results for `metadata`."""
    candidates = []
    for directory in sorted((output_directory / CACHE_DIRECTORY).glob("*/")):
        with suppress(UsageError, StopIteration):
            path = validation.check_path_within(next(directory.glob("*.safetensors")), output_directory)
            _, header = serialization.read_tensors(path, FILE_TYPE)
            stored_metadata = {key: header.get(key) for key in metadata}
            if "code" not in header and normalize_names(stored_metadata) == metadata:
                if directory.name == _compute_legacy_key(stored_metadata, task, probe_values):
                    return directory
                candidates.append(directory)
    # The legacy key of a registered task includes the source of one of marl's modules, which differs in this release.
    is_library_task = "/" in task.name and not task.get_user_code()
    return candidates[0] if is_library_task and len(candidates) == 1 else None


def _compute_legacy_key(metadata: dict[str, Any], task: Task, probe_values: list[Any]) -> str:
    return _compute_digest([metadata, _get_legacy_source(task.source), probe_values])


def _get_legacy_source(task_source: object) -> str | list[Any]:
    """Return the source code that constructs a task, and the `repr` of the values that are bound to it."""
    if isinstance(task_source, partial):
        arguments = [_get_legacy_source(argument) for argument in task_source.args]
        return [_get_legacy_source(task_source.func), arguments, repr(task_source.keywords)]
    if not callable(task_source):
        return repr(task_source)
    closure_values = [repr(cell.cell_contents) for cell in getattr(task_source, "__closure__", None) or ()]
    module = sys.modules.get(getattr(task_source, "__module__", ""))
    with suppress(OSError, TypeError):
        # A script also contains the call of the tournament, and editing that must not invalidate the cache.
        if module is None or module is sys.modules["__main__"]:
            return [inspect.getsource(task_source), closure_values]
        return [inspect.getsource(module), closure_values]
    # `inspect` finds no source for a class in a notebook, but does for its methods.
    if inspect.isclass(task_source):
        return [_get_legacy_source(member) for member in vars(task_source).values() if inspect.isfunction(member)]
    return []


def _compute_digest(content: object) -> str:
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:24]
