"""Static analysis of functions and modules: version-independent digests, and the names that they read and write."""

import ast
import dis
import functools
import hashlib
import inspect
import json
import linecache
import re
import sys
import warnings
import weakref
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from types import CodeType
from typing import Any

FunctionNode = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda
AccessPath = tuple[str, ...]
"""A variable, then its attributes and string keys: `config.reward["bonus"]` is `("config", "reward", "bonus")`."""

_IGNORED_FIELDS = ("ctx", "kind", "type_comment", "annotation", "returns", "simple", "type_params")
_IGNORED_OPCODES = ("NOP", "RESUME", "EXTENDED_ARG", "PUSH_NULL", "NOT_TAKEN")
_MUTATING_METHOD = re.compile(
    r"append\w*|extend\w*|insert|pop\w*|remove|clear|update|setdefault|add|discard|sort|reverse|fill|[a-z]\w*[a-z]_"
)
_SAMPLING_NAMES = re.compile(r"random|rand[n]?|rand(int|perm|range|n?_like)|uniform_?|normal_?")
_GENERATOR_NAMES = re.compile("default_rng|RandomState|Random|Generator")
PROCESS_DEPENDENT_NAMES = re.compile(
    r"__name__|getpid|gethostname|time|time_ns|perf_counter|monotonic|strftime|now|today"
    rf"|urandom|default_rng|uuid\d?|token_\w+|mk[ds]temp|{_SAMPLING_NAMES.pattern}"
)
"""An expression that uses one of these names has a different value in each process."""
HARDWARE_NAMES = re.compile("cpu_count|cuda")
"""An expression that uses one of these names has a different value on each machine."""
LOCATION_NAMES = re.compile("__file__")
"""An expression that uses one of these names depends on where the project is stored."""
ANY_OWNER = "*"
"""In `written_names`, it replaces the class name for a value that is modified in place through `self`."""


@dataclass(frozen=True)
class FunctionAnalysis:
    """The digest and the dependencies of one function, including its nested functions."""

    digest: str
    """The digest of its parameters and body. Stored runs hold it, so its input is part of the stored format."""
    global_reads: tuple[AccessPath, ...]
    """The access paths that start at a global variable."""
    closure_reads: tuple[AccessPath, ...]
    """The access paths that start at a variable of an enclosing function."""
    written_names: frozenset[str]
    """Non-local variables, attributes and keys that it modifies. `self.x` in class `C` is `"C.x"`.

    An update of `self.x` also gives `"*.x"`, since a class or module may hold the same mutable object.
    """
    imports: tuple[str, ...]
    """Modules that it imports when called. Relative imports have leading dots."""
    module: "ParsedModule | None"
    """The file or notebook cell that defines it, or None if the source is unavailable."""


class ParsedModule:
    """The syntax tree of a file or notebook cell, indexed by function and by assigned variable."""

    def __init__(self, text: str) -> None:
        self.tree = ast.parse(text)
        self.bindings: dict[str, ast.AST] = dict(_find_bindings(self.tree.body, prefix=""))
        """The last expression or `def` bound to each module variable and class attribute, by qualified name."""
        expressions = [statement.value for statement in self.tree.body if isinstance(statement, ast.Expr)]
        self._seeding_calls = [
            node for node in expressions if isinstance(node, ast.Call) and "seed" in ast.unparse(node.func)
        ]
        self.reassigned_names = frozenset(_find_reassignments(self.tree))
        """Variables, attributes and keys whose initial value need not be that of their binding."""
        self._functions_by_qualname = _index_functions(self.tree, first_unused_line=text.count("\n") + 2)

    def find_function(self, code: CodeType) -> FunctionNode | None:
        """Return the definition that compiles to `code`. A file that was edited after its import may have none."""
        expected = normalize_bytecode(code)
        candidates = self._functions_by_qualname.get(code.co_qualname, [])
        return next((node for compiled, node in candidates if normalize_bytecode(compiled) == expected), None)

    def find_seeding_calls(self, node: ast.AST) -> list[ast.Call]:
        """Return the top-level calls that seed a global generator, if the expression `node` samples from one."""
        uses_global_generator = self.depends_on(node, _SAMPLING_NAMES) and not self.depends_on(node, _GENERATOR_NAMES)
        return self._seeding_calls if uses_global_generator else []

    def depends_on(self, node: ast.AST | None, names: re.Pattern[str], visited: frozenset[str] = frozenset()) -> bool:
        """Return whether an expression uses one of `names`, directly or through the bindings of its variables."""
        if not isinstance(node, ast.expr):
            return False
        for child in ast.walk(node):
            match child:
                case ast.Name(id=name) | ast.Attribute(attr=name) if names.fullmatch(name):
                    return True
                case ast.Name(id=name) if name not in visited:
                    if self.depends_on(self.bindings.get(name), names, visited=visited | {name}):
                        return True
        return False


def _index_functions(tree: ast.Module, first_unused_line: int) -> dict[str, list[tuple[CodeType, FunctionNode]]]:
    """Compile `tree`, and return the code and the node of each function, by qualified name."""
    nodes_by_name_and_line: dict[tuple[str, int], FunctionNode] = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.Lambda):
            # Several lambdas can share a line, so each is moved to a line of its own.
            node.lineno = first_unused_line + len(nodes_by_name_and_line)
            node.end_lineno = node.lineno
            node.col_offset = 0
            node.end_col_offset = 0
            nodes_by_name_and_line["<lambda>", node.lineno] = node
        elif isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef):
            first_line = node.decorator_list[0].lineno if node.decorator_list else node.lineno
            nodes_by_name_and_line[node.name, first_line] = node
    module_code = compile(tree, "<source>", "exec", flags=ast.PyCF_ALLOW_TOP_LEVEL_AWAIT, dont_inherit=True)
    functions: dict[str, list[tuple[CodeType, FunctionNode]]] = {}
    for code in walk_code(module_code):
        function_node = nodes_by_name_and_line.get((code.co_name, code.co_firstlineno))
        if function_node is not None:
            functions.setdefault(code.co_qualname, []).append((code, function_node))
    return functions


_analyses: dict[int, FunctionAnalysis] = {}
"""A cache by the id of the code object, since equal code objects can come from different files."""


def analyze_function(code: CodeType) -> FunctionAnalysis:
    """Analyze the code that is loaded, even if its file has changed since.

    The digest is that of the syntax tree. Code without source, such as a script read from standard input, has the
    digest of its bytecode, which depends on the Python version.
    """
    if id(code) not in _analyses:
        weakref.finalize(code, _analyses.pop, id(code), None)
        module = parse_source(_read_source(code))
        node = module.find_function(code) if module else None
        reads = set(_find_reads(code, frozenset(code.co_freevars)))
        _analyses[id(code)] = FunctionAnalysis(
            digest=compute_digest(normalize_bytecode(code) if node is None else _normalize_function(node)),
            global_reads=tuple(sorted(path for is_global, path in reads if is_global)),
            closure_reads=tuple(sorted(path for is_global, path in reads if not is_global)),
            written_names=frozenset(_find_writes(node, code) if node else ()),
            imports=tuple(find_imports(node) if node else ()),
            module=module if node else None,
        )
    return _analyses[id(code)]


@functools.lru_cache(maxsize=256)
def parse_source(text: str) -> ParsedModule | None:
    """Parse `text`. Return None if it is not valid Python, as for a file that is being edited."""
    with suppress(SyntaxError, ValueError), warnings.catch_warnings(action="ignore"):
        return ParsedModule(text)
    return None


def parse_file(file: str) -> ParsedModule | None:
    """Parse the current content of `file`. Return None if it is not Python source."""
    linecache.checkcache(file)
    return parse_source("".join(linecache.getlines(file))) if file.endswith(".py") else None


def find_member_binding(binding: ast.AST | None, name: str) -> ast.expr | None:
    """Return the expression for `name` in a dict display or among the keyword arguments of a call."""
    if isinstance(binding, ast.Dict):
        entries = zip(binding.keys, binding.values, strict=True)
        return next((value for key, value in entries if isinstance(key, ast.Constant) and key.value == name), None)
    keywords = binding.keywords if isinstance(binding, ast.Call) else []
    return next((keyword.value for keyword in keywords if keyword.arg == name), None)


def find_access_paths(node: ast.AST) -> Iterator[AccessPath]:
    """Yield the longest access path of each variable that `node` reads."""
    members: list[str] = []
    root = node
    while isinstance(root, ast.Attribute | ast.Subscript):
        member = _get_member_name(root)
        if not member:
            break
        members.insert(0, member)
        root = root.value
    if isinstance(root, ast.Name):
        yield root.id, *members
    else:
        for child in ast.iter_child_nodes(root):
            yield from find_access_paths(child)


def _get_member_name(node: ast.AST) -> str | None:
    """Return `"name"` for `x.name` and for `x["name"]`, and None for any other node."""
    match node:
        case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))):
            return name
    return None


def _find_reassignments(tree: ast.Module) -> Iterator[str]:
    """Yield the names that are assigned outside classes, as by `CONFIG["level"] = args.level` in a script's `main`."""
    for statement in tree.body:
        if isinstance(statement, ast.ClassDef):
            continue
        nodes = list(ast.walk(statement))
        global_names = {name for node in nodes if isinstance(node, ast.Global) for name in node.names}
        targets = [target for node in nodes if isinstance(node, ast.Assign) for target in node.targets]
        for target in targets:
            member_name = _get_member_name(target)
            if member_name:
                yield member_name
            elif isinstance(target, ast.Name) and target.id in global_names:
                yield target.id


def compute_digest(data: object) -> str:
    """Return 16 hexadecimal digits of the SHA-256 of JSON-serializable `data`."""
    return hashlib.sha256(json.dumps(data, sort_keys=True).encode()).hexdigest()[:16]


def normalize_syntax(node: Any) -> Any:
    """Convert a syntax tree to JSON data without docstrings, annotations, positions or version-specific fields."""
    if isinstance(node, list):
        return [normalize_syntax(item) for item in node if not _has_no_effect(item)]
    if isinstance(node, ast.Constant):
        return ascii(node.value)
    if isinstance(node, ast.AnnAssign):
        return {"node": "Assign", "targets": [normalize_syntax(node.target)], "value": normalize_syntax(node.value)}
    if isinstance(node, ast.JoinedStr):
        # Some versions add empty strings to a format specification.
        return {"node": "JoinedStr", "values": [item for item in normalize_syntax(node.values) if item != "''"]}
    if not isinstance(node, ast.AST):
        return node
    fields = {name: normalize_syntax(value) for name, value in ast.iter_fields(node) if name not in _IGNORED_FIELDS}
    return {"node": type(node).__name__} | {name: value for name, value in fields.items() if value}


def find_imports(tree: ast.AST) -> Iterator[str]:
    """Yield each module that `tree` may import. In `from a import b`, `a.b` may be a module too."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            parent = "." * node.level + (node.module or "")
            yield parent
            yield from (f"{parent}{'.' if node.module else ''}{alias.name}" for alias in node.names)


def _read_source(code: CodeType) -> str:
    """Return the text of the file, notebook cell or `python -c` command that defines `code`, or an empty string."""
    if code.co_filename == "<string>" and sys.argv[:1] == ["-c"]:
        return sys.orig_argv[-len(sys.argv)]
    with suppress(OSError):
        return "".join(inspect.findsource(code)[0])
    return ""


def _has_no_effect(node: object) -> bool:
    """Return whether `node` is a bare annotation, a `pass` or a docstring."""
    if isinstance(node, ast.AnnAssign):
        return node.value is None
    return isinstance(node, ast.Pass) or (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant))


def _normalize_function(node: FunctionNode) -> Any:
    """Decorators and default values are omitted, since the function object holds their results."""
    parameters = normalize_syntax(node.args)
    parameters.pop("defaults", None)
    parameters.pop("kw_defaults", None)
    return [parameters, normalize_syntax(node.body)]


def _find_bindings(statements: list[ast.stmt], prefix: str) -> Iterator[tuple[str, ast.AST]]:
    """Yield the qualified name and the binding of each assignment and function definition."""
    for node in statements:
        if isinstance(node, ast.Assign | ast.AnnAssign) and node.value is not None:
            targets = node.targets if isinstance(node, ast.Assign) else [node.target]
            yield from ((prefix + target.id, node.value) for target in targets if isinstance(target, ast.Name))
        elif isinstance(node, ast.ClassDef):
            yield from _find_bindings(node.body, f"{prefix}{node.name}.")
        elif isinstance(node, ast.FunctionDef):
            yield prefix + node.name, node
            yield from _find_bindings(node.body, f"{prefix}{node.name}.<locals>.")
        elif isinstance(node, ast.If | ast.Try | ast.With):
            yield from _find_bindings(node.body + getattr(node, "orelse", []), prefix)


def walk_code(code: CodeType) -> Iterator[CodeType]:
    """Yield `code`, and recursively the code of the functions, classes and comprehensions that it contains."""
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from walk_code(constant)


def _get_instructions(code: CodeType) -> list[dis.Instruction]:
    return [instruction for instruction in dis.get_instructions(code) if instruction.opname not in _IGNORED_OPCODES]


def normalize_bytecode(code: CodeType) -> list[Any]:
    """Convert bytecode to JSON data that does not depend on line numbers or on the enclosing module."""
    instructions = _get_instructions(code)
    operations: list[Any] = []
    jumps: list[list[Any]] = []
    operation_indices: dict[int, int] = {}
    for instruction in instructions:
        operation_indices[instruction.offset] = len(operations)
        argument = instruction.argval
        local_accesses = re.findall("(?:LOAD|STORE)_FAST", instruction.opname)
        if local_accesses:
            # Python fuses two accesses to local variables only if they are on the same line, so they are split again.
            variable_names = argument if isinstance(argument, tuple) else [argument]
            operations += zip(local_accesses, variable_names, strict=False)
        elif instruction.opcode in dis.hasjrel:
            jumps.append([instruction.opname, argument])
            operations.append(jumps[-1])
        elif isinstance(argument, CodeType):
            operations.append(("CODE", normalize_bytecode(argument)))
        else:
            text = sorted(map(ascii, argument)) if isinstance(argument, frozenset) else ascii(argument)
            operations.append((instruction.opname, text))
    # Each jump target changes from a byte offset to an index into `operations`.
    for jump in jumps:
        target_offset = jump[1]
        jump[1] = next((index for offset, index in operation_indices.items() if offset >= target_offset), None)
    parameter_names = code.co_varnames[: code.co_argcount + code.co_kwonlyargcount]
    return [parameter_names, operations]


def _find_reads(code: CodeType, free_variables: frozenset[str]) -> Iterator[tuple[bool, AccessPath]]:
    """Yield `(is_global, path)` for each access path that starts at a global variable or one of `free_variables`."""
    # An augmented assignment copies its operands between the instructions of one access.
    instructions = [instruction for instruction in _get_instructions(code) if instruction.opname != "COPY"]
    for index, instruction in enumerate(instructions):
        is_global = instruction.opname in ("LOAD_GLOBAL", "LOAD_NAME", "LOAD_FROM_DICT_OR_GLOBALS")
        is_free = instruction.opname in ("LOAD_DEREF", "LOAD_FROM_DICT_OR_DEREF")
        if is_global or (is_free and instruction.argval in free_variables):
            yield is_global, (instruction.argval, *_find_accessed_members(instructions, index + 1))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _find_reads(constant, free_variables.intersection(constant.co_freevars))


def _find_accessed_members(instructions: list[dis.Instruction], index: int) -> Iterator[str]:
    """Yield the attributes and string keys that the instructions from `index` on access in a chain."""
    while index + 1 < len(instructions):
        instruction, next_instruction = instructions[index : index + 2]
        is_string = instruction.opname == "LOAD_CONST" and isinstance(instruction.argval, str)
        is_subscript = next_instruction.opname in ("BINARY_SUBSCR", "STORE_SUBSCR") or next_instruction.argrepr == "[]"
        if instruction.opname in ("LOAD_ATTR", "STORE_ATTR"):
            index += 1
        elif is_string and is_subscript:
            index += 2
        elif is_string and instructions[index - 1].argval == "get":
            index += 1
        else:
            return
        yield instruction.argval


def _find_writes(function: FunctionNode, code: CodeType) -> Iterator[str]:
    """Yield the entries of `FunctionAnalysis.written_names`. An *update* modifies a value instead of replacing it."""
    class_name = code.co_qualname.rpartition(".")[0].rpartition(".")[2]
    local_names = {*code.co_varnames, *code.co_cellvars} - {"cls"}
    for node in ast.walk(function):
        match node:
            case ast.Global(names=names) | ast.Nonlocal(names=names):
                yield from names
                continue
            case ast.AugAssign(target=target):
                is_update = True
            case ast.Call(func=ast.Attribute(value=target, attr=method)) if _MUTATING_METHOD.fullmatch(method):
                is_update = True
            case ast.Attribute(ctx=ast.Store() | ast.Del()) | ast.Subscript(ctx=ast.Store() | ast.Del()):
                target = node
                is_update = False
            case _:
                continue
        # `x[0] = value` updates x, whereas `x["key"] = value` assigns a member of its own.
        while isinstance(target, ast.Subscript) and not isinstance(getattr(target.slice, "value", None), str):
            target = target.value
            is_update = True
        # "agent.mass = mass" configures a local object. It says nothing about another variable named "mass".
        root_name = ast.unparse(target).partition(".")[0].partition("[")[0]
        is_shared = root_name not in local_names or "__class__" in ast.unparse(target)
        match target:
            case ast.Name(id=name) if is_shared:
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if is_update and not is_shared:
                yield from (f"{class_name}.{name}", f"{ANY_OWNER}.{name}")
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(value=str(name))) if (
                is_shared or is_update
            ):
                yield name
            case ast.Attribute(value=ast.Name(id="self"), attr=name) if not code.co_name.endswith("init__"):
                yield f"{class_name}.{name}"
