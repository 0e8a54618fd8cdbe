"""Converts an object to JSON data, and collects the user's definitions that it depends on.

Stored runs hold digests of this data, so its keys, strings and nesting are part of the stored format.
"""

import ast
import dataclasses
import enum
import functools
import hashlib
import importlib.util
import inspect
import os
import re
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from numbers import Number
from pathlib import Path, PurePath
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

from marl import source_code
from marl.code_origin import (
    LIBRARY_PACKAGES,
    find_module_file,
    get_file_name,
    get_module_and_file,
    is_user_module,
    unwrap_callable,
)
from marl.identity.introspection import (
    MISSING,
    find_defining_module,
    get_attributes,
    get_globals,
    get_member,
    get_name,
    is_seed,
)
from marl.identity.variable_history import Description, InitialValue, VariableSnapshot, get_history
from marl.source_code import AccessPath, ParsedModule, compute_digest

_CONVENTIONAL_NAMES = ("Scenario", "HeuristicPolicy", "env", "raw_env", "parallel_env", "par_fn")
"""Every VMAS scenario or PettingZoo environment uses these names. Some are closures around the environment's class."""
_CONFIGURATION_PACKAGES = ("argparse.", "types.", "vmas.", "gymnasium.", "torch.distributions.", "networkx.", "scipy.")
"""Instances of the classes in these packages are described by their attributes."""
_VOLATILE_ATTRIBUTE = re.compile(r"__\w+__|_(\w+_)?random\w*")
"""Matches the attributes that hold a library's caches and random generators."""
_PRINTABLE_PACKAGES = ("operator.", "re.", "datetime.", "shapely.")
"""Instances of the classes in these packages are described by `str`."""
_DEVICE_NAME = re.compile(r"(cpu|cuda|mps)(:\d+)?")
_GENERATED_CLASS_ATTRIBUTES = ("_abc_impl", "_is_protocol", "_is_runtime_protocol")
_MAX_DEPTH = 64


class Definition(NamedTuple):
    """A user-defined function, class, variable or module."""

    file: str
    name: str
    digest: str


class Describer:
    """Describes `root` on construction, together with all the user's code that it refers to.

    In this class, a *binding* is the expression that the source assigns to a variable, and a *literal* is the value of
    a binding that is a Python literal.

    Args:
        root: Any object.
        first_pass: An earlier `Describer` of `root`. It has found the variables that the code modifies, which then
            count with their initial values. With None, every variable counts with its current value.
        ignore_seeds: Whether to omit the values for which `is_seed` is true.

    Attributes:
        description: The JSON data for `root`. It refers to `definitions` by name or digest.
        definitions: The user's definitions that `root` depends on.
        written_names: The union of `FunctionAnalysis.written_names` over those definitions.
        reassigned_names: The union of `ParsedModule.reassigned_names` over their modules.
        modified_names: The variables that `root` reads and that the code of `first_pass` modifies.
        has_seed: Whether `is_seed` is true for any variable.
        source_files: The files of `definitions`.
        variable_snapshot: The current description of each variable.
    """

    def __init__(self, root: object, *, first_pass: "Describer | None" = None, ignore_seeds: bool = False) -> None:
        self.definitions: set[Definition] = set()
        self.written_names: set[str] = set()
        self.reassigned_names: set[str] = set()
        self.modified_names: set[str] = set()
        self.has_seed = False
        self.source_files: set[str] = set()
        self.variable_snapshot: VariableSnapshot = {}
        self._first_pass = first_pass
        self._ignore_seeds = ignore_seeds
        self._references: list[FunctionType | type] = []
        self._ancestor_ids: set[int] = set()
        # Each instance and dict is described once, since a graph of objects has exponentially many paths. The entry
        # keeps the object alive, so that its id is not reused.
        self._descriptions_by_id: dict[int, tuple[object, Description]] = {}
        self._imported_modules: set[str] = set()

        module_name, file = get_module_and_file(unwrap_callable(root))
        package = module_name.partition(".")[0]
        # The object's own package is analysed even if it is installed, as after `pip install .`.
        self._root_package = None if package in LIBRARY_PACKAGES or package in sys.stdlib_module_names else package
        self._base_directories = [Path(file).absolute().parent, Path.cwd()]

        self.description = self._describe_value(root)
        visited_ids = set()
        for reference in self._references:  # The list grows during the loop.
            if id(reference) in visited_ids:
                continue
            visited_ids.add(id(reference))
            if isinstance(reference, type):
                self._add_class(reference)
            else:
                self._add_function(reference)

    def compute_digest(self) -> str:
        """Return the digest of `root`. It omits file names, so that a script and an import of the same code agree."""
        named_digests = sorted((definition.name, definition.digest) for definition in self.definitions)
        return compute_digest([self.description, named_digests])

    def _is_user_module(self, name: str, file: str) -> bool:
        return name.partition(".")[0] == self._root_package or is_user_module(name, file)

    def _is_user_code(self, definition: object) -> bool:
        module_name, file = get_module_and_file(definition)
        return self._is_user_module(module_name, file)

    def _add_source_file(self, container: type | ModuleType) -> None:
        _, file = get_module_and_file(container)
        self.source_files.add(file)

    # Values

    def _describe_value(self, value: Any, literal: object = MISSING) -> Description:
        """`literal` is that of the variable that holds `value`."""
        if isinstance(value, enum.Enum):
            return [self._describe_value(type(value)), value.name, self._describe_value(value.value)]
        if isinstance(value, str | PurePath):
            return "device" if _DEVICE_NAME.fullmatch(str(value)) else ascii(self._make_path_relative(str(value)))
        if hasattr(type(value), "__array__") and hasattr(type(value), "shape") and not isinstance(value, Mapping):
            return _describe_array(value)
        if isinstance(value, Number | bytes | bytearray | range | slice | None) or type(value).__name__ == "dtype":
            return ascii(value)
        if id(value) in self._ancestor_ids or len(self._ancestor_ids) >= _MAX_DEPTH:
            return "recursive"
        if id(value) in self._descriptions_by_id:
            _, description = self._descriptions_by_id[id(value)]
            return description
        self._ancestor_ids.add(id(value))
        description = self._describe_compound_value(value, literal)
        self._ancestor_ids.remove(id(value))
        if _has_key(description, "members"):
            self._descriptions_by_id[id(value)] = (value, description)
        return description

    def _describe_compound_value(self, value: Any, literal: object) -> Description:
        if isinstance(value, list | tuple) or (isinstance(value, Sequence) and not self._is_user_code(type(value))):
            return [self._describe_value(item) for item in value]
        if isinstance(value, set | frozenset):
            return sorted(compute_digest(self._describe_value(item)) for item in value)
        if isinstance(value, Mapping) and value is not os.environ:
            literals = literal if isinstance(literal, dict) else {}
            return {"members": compute_digest(self._describe_members(value, dict(value.items()), literals))}
        if isinstance(value, functools.partial | functools.partialmethod):
            return {"partial": [self._describe_value(item) for item in (value.func, value.args, value.keywords)]}
        if isinstance(value, MethodType):
            return {"method": [self._describe_value(value.__func__), self._describe_value(value.__self__)]}
        if isinstance(value, property):
            return {"property": self._describe_value([value.fget, value.fset])}
        if isinstance(value, functools.cached_property):
            return {"property": self._describe_value([value.func, None])}
        if isinstance(value, ModuleType):
            self._add_import(value.__name__, package=None)
            return {"module": value.__name__}
        if isinstance(value, FunctionType | type) and self._is_user_code(value):
            self._references.append(value)
            return {"class": value.__qualname__} if isinstance(value, type) else self._describe_function(value)
        if not self._is_user_code(type(value)):
            if isinstance(value, staticmethod | classmethod) or "__wrapped__" in getattr(value, "__dict__", ()):
                overloads = getattr(value, "registry", {})  # Those of functools.singledispatch.
                return {"wrapper": self._describe_value([value.__wrapped__, *overloads.values()])}
            if inspect.isbuiltin(value) and not isinstance(value.__self__, ModuleType | type | None):
                return {"method": [value.__name__, self._describe_value(value.__self__)]}
            if isinstance(value, type) or inspect.isroutine(value) or type(value).__name__ == "ufunc":
                return self._describe_library_code(value)
        return self._describe_instance(value)

    def _describe_library_code(self, definition: object) -> Description:
        """The module is omitted where the name suffices, since definitions move between a library's releases."""
        name = get_name(definition)
        if name not in _CONVENTIONAL_NAMES:
            return {"library": name}
        module_name, _ = get_module_and_file(definition)
        closure = inspect.getclosurevars(definition).nonlocals if isinstance(definition, FunctionType) else {}
        wrapped = [self._describe_value(value) for value in closure.values() if isinstance(value, FunctionType | type)]
        return {"library": f"{module_name}.{name}", "wrapped": wrapped}

    def _describe_instance(self, instance: Any) -> Description:
        cls = type(instance)
        is_user_class = self._is_user_code(cls)
        attributes = get_attributes(instance)
        is_torch_module = "_parameters" in attributes and "_modules" in attributes
        if is_torch_module:
            attributes = _select_module_attributes(instance, attributes, is_user_class=is_user_class)
        elif not is_user_class:
            module_prefix = f"{cls.__module__}."
            if module_prefix.startswith(_CONFIGURATION_PACKAGES) or dataclasses.is_dataclass(cls):
                attributes = {
                    name: value for name, value in attributes.items() if not _VOLATILE_ATTRIBUTE.fullmatch(name)
                }
            elif module_prefix.startswith(_PRINTABLE_PACKAGES):
                return ascii(str(instance))
            else:
                return {"opaque": cls.__name__}
        members = self._describe_members(instance, attributes, literals={})
        return {"instance": self._describe_value(cls), "members": compute_digest(members)}

    def _describe_function(self, function: FunctionType) -> Description:
        """Describe the code, closure and default arguments. `_add_function` covers the global variables."""
        code = function.__code__
        analysis = source_code.analyze_function(code)
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        closure = {}
        for path in analysis.closure_reads:
            cell = cells[path[0]]
            with suppress(ValueError):  # The cell of an unassigned variable is empty.
                variables = {path[0]: cell.cell_contents}
                closure[".".join(path)] = self._describe_path(cell, variables, path, module=None)
        # The defaults belong to the last parameters.
        parameter_names = reversed(code.co_varnames[: code.co_argcount])
        defaults = [
            self._describe_variable(function, ("default", name), value)
            for name, value in zip(parameter_names, reversed(function.__defaults__ or ()), strict=False)
        ]
        keyword_defaults = self._describe_value(function.__kwdefaults__)
        return {"function": analysis.digest, "closure": closure, "defaults": [defaults, keyword_defaults]}

    def _make_path_relative(self, path: str) -> str:
        if PurePath(path).is_absolute():
            for directory in self._base_directories:
                if PurePath(path).is_relative_to(directory):
                    return PurePath(path).relative_to(directory).as_posix()
        return path

    # Variables

    def _describe_members(
        self, owner: object, members: Mapping[Any, object], literals: Mapping[Any, object]
    ) -> list[Description]:
        """Return a sorted `[name, description]` pair for each member, including those deleted at run time."""
        history = get_history(owner)
        if history.initial_names is None:
            history.initial_names = list(members)
        pairs = []
        for name in dict.fromkeys([*history.initial_names, *members]):
            value = members.get(name, MISSING)
            description = self._describe_variable(owner, name, value, literal=literals.get(name, MISSING))
            if description is not None:
                pairs.append([self._describe_value(name), description])
        return sorted(pairs, key=lambda pair: str(pair[0]))

    def _describe_variable(
        self, owner: object, name: Hashable, value: object, *, literal: object = MISSING
    ) -> Description:
        """Describe the initial value of a state variable, or the current value of any other. None means undefined."""
        history = get_history(owner)
        if is_seed(name, value):
            self.has_seed = True
            if self._ignore_seeds:
                return "seed"
        if self._first_pass is not None and self._is_state(owner, name, value):
            if self._is_written(owner, name, value):
                self.modified_names.add(str(name))
            if name in history.final_scalars and not self._is_written(owner, name, value):
                history.detect_reassignment(name, Describer(value).description)
            elif literal is not MISSING and name not in self._first_pass.reassigned_names:
                return Describer(literal).description
            initial_value = history.initial_values.get(name, InitialValue(None, references=[]))
            self._references += initial_value.references
            return initial_value.description
        reference_count = len(self._references)
        description = None if value is MISSING else self._describe_value(value, literal)
        if history.initial_names is None or name in history.initial_names:
            history.initial_values.setdefault(name, InitialValue(description, self._references[reference_count:]))
        # A container with named members does not become state when one of them changes, only when it is replaced.
        self.variable_snapshot[id(owner), name] = id(value) if _has_key(description, "members") else description
        return description

    def _is_state(self, owner: object, name: Hashable, value: object) -> bool:
        """Return whether the variable changes at run time, according to `track_state` or to the source."""
        is_tracked = self._first_pass is not None and name in get_history(owner).state_names
        return is_tracked or self._is_written(owner, name, value)

    def _is_written(self, owner: object, name: Hashable, value: object) -> bool:
        """Return whether the source of the described code modifies the variable."""
        if self._first_pass is None:
            return False
        candidate_names = {name, *(f"{cls.__name__}.{name}" for cls in type(owner).__mro__)}
        is_mutable = not isinstance(value, Number | str | tuple | None)
        if is_mutable:
            candidate_names.add(f"{source_code.ANY_OWNER}.{name}")
        return not candidate_names.isdisjoint(self._first_pass.written_names)

    def _describe_path(
        self, owner: object, variables: Mapping[str, Any], path: AccessPath, *, module: ParsedModule | None
    ) -> Description:
        """Describe only the member that the code reads, so that `args.speed` does not depend on `args.frames`.

        Args:
            owner: The namespace or closure cell that holds the first variable of `path`.
            variables: The values of the variables of `owner`.
            path: It is followed for as long as each member can be resolved and is not run-time state.
            module: The source that binds the first variable, if there is one.
        """
        name, *remaining_names = path
        value = variables.get(name, MISSING)
        binding = module.bindings.get(name) if module else None
        while remaining_names and not self._is_state(owner, name, value):
            member_name = remaining_names.pop(0)
            if isinstance(value, Mapping) and member_name == "get" and remaining_names:
                member_name = remaining_names.pop(0)
            if isinstance(value, ModuleType | type):
                container = self._find_user_container(value, member_name)
                if container is None:
                    break
                self._add_source_file(container)
                module = find_defining_module(container)
                prefix = f"{container.__qualname__}." if isinstance(container, type) else ""
                binding = module.bindings.get(prefix + member_name) if module else None
                variables = get_globals(container)
                owner = container if isinstance(container, type) else variables
                value = vars(container)[member_name]
            else:
                member = get_member(value, member_name)
                member_binding = source_code.find_member_binding(binding, member_name)
                if member is MISSING or (member_binding is None and _is_process_dependent(value, binding, module)):
                    break
                binding = member_binding
                owner = value
                value = member
            name = member_name
        if module and binding and _is_process_dependent(value, binding, module):
            return self._describe_binding(binding, variables, module)
        with self._extend_base_directories(binding, variables, module):
            description = self._describe_variable(owner, name, value, literal=_evaluate_literal(binding))
        if module and binding and _has_key(description, "opaque"):
            return self._describe_binding(binding, variables, module)
        return description

    def _find_user_container(self, value: type | ModuleType, member_name: str) -> type | ModuleType | None:
        """Return the user's module or base class that defines the member, if it can be described on its own."""
        candidates = getattr(value, "__mro__", [value])
        container = next((candidate for candidate in candidates if member_name in vars(candidate)), None)
        if container is None or not self._is_user_code(container):
            return None
        # A method can use any member of its class.
        is_method = isinstance(container, type) and hasattr(type(vars(container)[member_name]), "__get__")
        return None if is_method else container

    @contextmanager
    def _extend_base_directories(
        self, binding: ast.AST | None, variables: Mapping[str, Any], module: ParsedModule | None
    ) -> Iterator[None]:
        """If `binding` uses `__file__`, make paths relative to the nearest directory that contains that file."""
        previous_directories = self._base_directories
        if module and module.depends_on(binding, source_code.LOCATION_NAMES):
            self._base_directories = list(Path(variables.get("__file__", "")).absolute().parents)
        try:
            yield
        finally:
            self._base_directories = previous_directories

    def _describe_binding(self, binding: ast.AST, variables: Mapping[str, Any], module: ParsedModule) -> Description:
        """Describe a variable by the source that defines it, where its value is opaque or differs between processes."""
        if id(binding) in self._ancestor_ids:
            return "recursive"
        self._ancestor_ids.add(id(binding))
        nodes = [binding, *module.find_seeding_calls(binding)]
        paths = {path for node in nodes for path in source_code.find_access_paths(node) if not path[0].startswith("__")}
        reads = [self._describe_path(variables, variables, path, module=module) for path in sorted(paths)]
        self._ancestor_ids.remove(id(binding))
        return {"source": source_code.normalize_syntax(nodes), "reads": reads}

    # Definitions

    def _add_function(self, function: FunctionType) -> None:
        """Add the code of `function`, the global variables that it reads, and the modules that it imports."""
        analysis = source_code.analyze_function(function.__code__)
        file_name = get_file_name(function)
        namespace = function.__globals__
        self.written_names |= analysis.written_names
        if analysis.module:
            self.reassigned_names |= analysis.module.reassigned_names
        self.source_files.add(function.__code__.co_filename)
        self.definitions.add(Definition(file_name, function.__code__.co_qualname, analysis.digest))
        for path in analysis.global_reads:
            variable_name = path[0]
            if not variable_name.isidentifier() or variable_name.startswith("__"):
                continue
            description = self._describe_path(namespace, namespace, path, module=analysis.module)
            if _has_key(description, "module") or _has_key(description, "library"):
                # The function's own digest covers the name, so only an alias needs a definition.
                if variable_name not in description.values():
                    self.definitions.add(Definition(file_name, variable_name, compute_digest(description)))
            elif description is not None:
                self.definitions.add(Definition(file_name, ".".join(path), compute_digest(description)))
        for module_name in analysis.imports:
            self._add_import(module_name, package=namespace.get("__package__"))

    def _add_class(self, cls: type) -> None:
        """Add the bases of `cls`, and each member that its source defines."""
        members = {name: member for name, member in vars(cls).items() if not self._is_generated(cls, name, member)}
        self._add_source_file(cls)
        module = find_defining_module(cls)
        literals = {}
        for name, member in members.items():
            binding = module.bindings.get(f"{cls.__qualname__}.{name}") if module else None
            literals[name] = _evaluate_literal(binding)
            if module is None or binding is None or isinstance(member, enum.Enum):
                continue
            if _is_process_dependent(member, binding, module):
                members[name] = compute_digest(self._describe_binding(binding, get_globals(cls), module))
            elif module.depends_on(binding, source_code.LOCATION_NAMES):
                with self._extend_base_directories(binding, get_globals(cls), module):
                    members[name] = compute_digest(self._describe_value(member))
        if dataclasses.is_dataclass(cls):
            members["__fields__"] = [
                (field.name, field.default_factory)
                for field in dataclasses.fields(cls)
                if field.default_factory is not dataclasses.MISSING
            ]
        file_name = get_file_name(cls)
        bases_digest = compute_digest(self._describe_value(cls.__bases__))
        self.definitions.add(Definition(file_name, cls.__qualname__, bases_digest))
        for quoted_name, description in self._describe_members(cls, members, literals):
            qualified_name = f"{cls.__qualname__}.{quoted_name[1:-1]}"
            self.definitions.add(Definition(file_name, qualified_name, compute_digest(description)))

    def _is_generated(self, cls: type, name: str, member: Any) -> bool:
        """Return whether Python or a library added this class member. Those differ between versions."""
        if not name.startswith("_"):
            return False
        function = inspect.unwrap(member) if callable(member) or isinstance(member, classmethod) else None
        if isinstance(function, FunctionType):
            code = function.__code__
            is_synthesized = code.co_qualname.startswith("__create_fn__") or code.co_name == "__annotate__"
            is_tuple_constructor = name == "__new__" and "_fields" in vars(cls)
            return is_synthesized or is_tuple_constructor or not self._is_user_code(function)
        reserved_suffix = "_" if issubclass(cls, enum.Enum) else "__"
        return name.endswith(reserved_suffix) or name in _GENERATED_CLASS_ATTRIBUTES

    def _add_import(self, name: str, package: str | None) -> None:
        """Add an entire module of the user's, and those that it imports, without running any of them."""
        with suppress(ImportError, ValueError):
            name = importlib.util.resolve_name(name, package)
            if name in self._imported_modules or name.partition(".")[0] in (*LIBRARY_PACKAGES, "__main__"):
                return
            self._imported_modules.add(name)
            file = find_module_file(name)
            if not file or not self._is_user_module(name, file):
                return
            module = source_code.parse_file(file)
            if module is None:
                return
            self.source_files.add(file)
            digest = compute_digest(source_code.normalize_syntax(module.tree))
            self.definitions.add(Definition(Path(file).name, "<module>", digest))
            parent_package = name if Path(file).name == "__init__.py" else name.rpartition(".")[0]
            for imported_name in source_code.find_imports(module.tree):
                self._add_import(imported_name, package=parent_package)


def _has_key(description: Description, key: str) -> bool:
    return isinstance(description, dict) and key in description


def _select_module_attributes(module: Any, attributes: Mapping[str, object], *, is_user_class: bool) -> dict[str, Any]:
    """Return the hyperparameters, parameters, buffers and submodules of a torch module."""
    selected = {}
    for name, value in attributes.items():
        if name.startswith("_") or name == "training":
            continue
        # The other attributes of a library's module vary with the library version.
        is_constant = name in getattr(type(module), "__constants__", ())
        if is_user_class or is_constant or callable(value) or name.endswith("_keys"):
            selected[name] = value
    return selected | module._parameters | module._buffers | module._modules


def _evaluate_literal(binding: ast.AST | None) -> object:
    with suppress(ValueError, TypeError):
        return ast.literal_eval(binding)  # type: ignore[arg-type]
    return MISSING


def _is_process_dependent(value: object, binding: ast.AST | None, module: ParsedModule | None) -> bool:
    """Return whether `value` comes from the clock or from random numbers, or is a number that the hardware decides."""
    if module is None:
        return False
    if module.depends_on(binding, source_code.PROCESS_DEPENDENT_NAMES):
        return True
    return isinstance(value, Number) and module.depends_on(binding, source_code.HARDWARE_NAMES)


def _describe_array(array: Any) -> Description:
    """Describe a NumPy array or scalar, or a tensor on any device."""
    if hasattr(array, "detach"):
        array = array.detach().cpu().to_dense()
        if "bfloat16" in str(array.dtype):  # NumPy has no such dtype.
            array = array.float()
    array = array.__array__()
    if not array.shape:
        return ascii(array.tolist())
    content = ascii(array.tolist()).encode() if array.dtype.hasobject else array.tobytes()
    return {"array": [str(array.dtype), list(array.shape), hashlib.sha256(content).hexdigest()]}
