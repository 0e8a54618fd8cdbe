"""Finds PettingZoo and Gymnasium environments by name."""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import gymnasium
import pettingzoo
from gymnasium.error import DependencyNotInstalled

from marl.errors import UsageError, make_unknown_name_error
from marl.optional_dependencies import is_installed, require_package

EnvConstructor = Callable[..., Any]


def list_env_names() -> list[str]:
    """Return the task name of every registered env with simultaneous actions. Some need further packages."""
    return [*_get_pettingzoo_specs(pettingzoo.parallel_registry), *_get_gymnasium_specs()]


def find_env_constructor(name: str) -> tuple[str, EnvConstructor]:
    """Return the full name of `"pettingzoo/ID"` or `"gym/ID"`, and a function that builds it from its options."""
    library, _, env_id = name.partition("/")
    return _find_pettingzoo_env(name, env_id) if library == "pettingzoo" else _find_gymnasium_env(env_id)


def _find_pettingzoo_env(name: str, env_id: str) -> tuple[str, EnvConstructor]:
    specs = _get_pettingzoo_specs(pettingzoo.aec_registry) | _get_pettingzoo_specs(pettingzoo.parallel_registry)
    namespace, _, short_name = env_id.replace("-v", "_v").rpartition("/")
    if name in specs:
        matches = [name]
    else:
        # The namespace and the version are optional.
        matches = [
            full_name
            for full_name, spec in specs.items()
            if short_name in (spec.name, full_name.rpartition("/")[2]) and namespace in ("", spec.namespace)
        ]
    if len({specs[match].namespace for match in matches}) > 1:
        raise UsageError(f"{name} is ambiguous. Choose from: {', '.join(matches)}.")
    if not matches:
        if namespace == "mpe" or short_name.startswith("simple"):
            require_package("mpe2", extra="mpe", purpose=name)
        raise make_unknown_name_error("PettingZoo", "task", name, valid_names=specs, list_command="marl list")
    full_name = max(matches, key=lambda match: specs[match].version or 0)
    spec = specs[full_name]
    install_hint = f'Try: pip install "pettingzoo[{spec.namespace}]"'
    return full_name, partial(_construct_env, spec.make, full_name, install_hint)


def _find_gymnasium_env(env_id: str) -> tuple[str, EnvConstructor]:
    module, separator, short_name = env_id.rpartition(":")
    if module:
        try:
            importlib.import_module(module)
        except ImportError as error:
            raise UsageError(f"gym/{env_id} needs the module {module!r}: {error}. Install it.") from error
    specs = _get_gymnasium_specs()
    matches = [spec for spec in specs.values() if short_name in (spec.id, spec.id.removesuffix(f"-v{spec.version}"))]
    if not matches:
        name_error = make_unknown_name_error(
            "Gymnasium", "task", f"gym/{short_name}", valid_names=specs, list_command="marl list"
        )
        raise UsageError(f"{name_error} If another package registers it, name that package: gym/PACKAGE:{short_name}")
    spec = max(matches, key=lambda match: match.version or 0)
    full_name = f"gym/{module}{separator}{spec.id}"
    # Gymnasium's passive checker would report an invalid value before marl's checks could name its key.
    constructor = partial(gymnasium.make, spec, disable_env_checker=True)
    return full_name, partial(_construct_env, constructor, full_name, "Install it and try again.")


def _construct_env(constructor: EnvConstructor, name: str, install_hint: str, /, **options: Any) -> Any:
    """Call `constructor`, and convert a missing dependency into a `UsageError`."""
    try:
        return constructor(**options)
    except (ImportError, DependencyNotInstalled) as error:
        reason = str(error).rstrip(".")
        raise UsageError(f"{name} needs a package that is missing: {reason}. {install_hint}") from error


def _get_pettingzoo_specs(registry: dict[str, pettingzoo.EnvSpec]) -> dict[str, pettingzoo.EnvSpec]:
    """Return the entries of `registry` by task name."""
    if is_installed("mpe2"):
        importlib.import_module("mpe2")  # Registers its envs.
    specs = {}
    for spec in registry.values():
        env_id = spec.id.replace(f"-v{spec.version}", f"_v{spec.version}")
        specs[f"pettingzoo/{env_id}"] = spec
    return specs


def _get_gymnasium_specs() -> dict[str, gymnasium.envs.registration.EnvSpec]:
    return {f"gym/{env_id}": spec for env_id, spec in gymnasium.registry.items() if spec.entry_point is not None}
