"""Finds the bundled scenario classes by task name, and inspects scenario classes."""

import importlib
import pkgutil
from functools import partial
from typing import Any

import vmas
from vmas.simulator.scenario import BaseScenario

import marl_scenarios
from marl.envs.vmas.options import get_scenario_options
from marl.errors import make_unknown_name_error

LIBRARY_NAMES = ("vmas", "marl")
"""The prefixes of the bundled scenarios' task names."""
ScenarioSource = type[BaseScenario] | partial[BaseScenario]


def get_scenario_modules() -> dict[str, str]:
    """Return the module name of each bundled scenario, by task name."""
    vmas_names_by_package = {
        "vmas.scenarios": vmas.scenarios,
        "vmas.scenarios.mpe": vmas.mpe_scenarios,
        "vmas.scenarios.debug": vmas.debug_scenarios,
    }
    modules = {
        f"vmas/{name}": f"{package}.{name}" for package, names in vmas_names_by_package.items() for name in names
    }
    for module in pkgutil.iter_modules(marl_scenarios.__path__):
        if not module.name.startswith("_"):
            modules[f"marl/{module.name}"] = f"marl_scenarios.{module.name}"
    return modules


def find_scenario_class(name: str) -> type[BaseScenario]:
    """Return the scenario class of the task `"vmas/NAME"` or `"marl/NAME"`, or raise `UsageError`."""
    modules = get_scenario_modules()
    if name not in modules:
        raise make_unknown_name_error("marl", "task", name, valid_names=modules, list_command="marl list")
    return importlib.import_module(modules[name]).Scenario


def get_scenario_class(source: Any) -> Any:
    """Return the callable that `source` wraps if it is a `partial`, and otherwise `source`."""
    return source.func if isinstance(source, partial) else source


def is_scenario(source: object) -> bool:
    """Return whether `source` is a scenario class or a `partial` of one."""
    scenario_class = get_scenario_class(source)
    return isinstance(scenario_class, type) and issubclass(scenario_class, BaseScenario)


def is_bundled(source: ScenarioSource) -> bool:
    """Return whether the scenario class is defined by VMAS or by this package."""
    return get_scenario_class(source).__module__.startswith(("vmas.", "marl_scenarios."))


def get_option_names(source: ScenarioSource) -> list[str]:
    """Return the names of the options that the scenario's source code reads, and of the simulator's options."""
    return get_scenario_options(get_scenario_class(source)).names
