"""What changes the identity of a user's code, and what does not."""

import importlib
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import torch

from marl.file_import import import_from_file
from marl.identity import compute_identity, track_state

SCRIPT = '''
import argparse, collections, dataclasses, enum, functools, itertools, random, time
from pathlib import Path

import neighbour
from neighbour import Base

FRAMES = 1000
BONUS = 1.0
CONFIG = {"speed": 2, "frames": 1000, "level": 0}
ARGUMENTS = argparse.Namespace(radius=0.1, frames=1000)
MAP_FILE = Path(__file__).parent / "map.txt"
STARTED = time.time()
GENERATOR = random.Random(7)
HISTORY = []
Point = collections.namedtuple("Point", "x y")


class Stage(enum.Enum):
    EASY = 1


@dataclasses.dataclass(frozen=True)
class Weights:
    distance: float = 0.5
    layers: list = dataclasses.field(default_factory=lambda: [64])


@functools.cache
def shape_reward(distance: float, scale=3):
    """Return the shaped reward."""
    return -distance * scale  # Closer is better.


def unrelated():
    return 1


class Scenario(Base):
    """A scenario."""

    level = 0
    size = 4
    orderings = (lambda a, b: a - b), (lambda a, b: a + b)

    def reset(self):
        type(self).level += 1
        CONFIG["level"] += 1
        HISTORY.append(GENERATOR.random())

    @property
    def label(self):
        return f"{self.size:>{self.level}}{MAP_FILE}{STARTED!r}"

    def reward(self, agent):
        import lazy

        agent.size = self.size
        total: float = sum(BONUS * part for part in (CONFIG["speed"], ARGUMENTS.radius, neighbour.PENALTY))
        if total in {1, 2, 3}:
            total += shape_reward(Weights().distance)
        return Point(total, Stage.EASY), [lazy.OFFSET for _ in super().parts()]
'''
NEIGHBOUR = """
PENALTY = -5
UNUSED = 0

class Base:
    def parts(self):
        return range(2)
"""
FILES = {"script.py": SCRIPT, "neighbour.py": NEIGHBOUR, "lazy.py": "OFFSET = 10\n"}


@pytest.fixture
def load_project(tmp_path, monkeypatch):
    """Return a function that imports the project, with one replacement in its text, from a new directory."""

    def import_project(old="", new=""):
        directory = tmp_path / str(len(list(tmp_path.iterdir())))
        directory.mkdir()
        assert any(old in text for text in FILES.values())
        for name, text in FILES.items():
            (directory / name).write_text(text.replace(old, new))
            sys.modules.pop(name.removesuffix(".py"), None)
        monkeypatch.syspath_prepend(directory)
        return importlib.import_module("script")

    yield import_project
    for name in FILES:
        sys.modules.pop(name.removesuffix(".py"), None)


def test_digest_equals_stored_value_on_every_python_version(load_project):
    identity = compute_identity(load_project().Scenario)
    assert (identity.file, identity.name, identity.digest) == ("script.py", "Scenario", "78313388f25f4078")


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("# Closer is better.", "# Nearer is better.\n\n"),
        ('"""A scenario."""', ""),
        ("Return the shaped reward.", "Other words."),
        ("-distance * scale", "(\n-distance\n*scale)"),
        ("total: float", "total"),
        ("FRAMES = 1000", "FRAMES = 2000"),
        ('"frames": 1000', '"frames": 2000'),
        ("frames=1000", "frames=2000"),
        ("return 1", "return 2"),
        ("UNUSED = 0", "UNUSED = 1"),
    ],
)
def test_unrelated_edit_keeps_digest(load_project, old, new):
    assert compute_identity(load_project().Scenario) == compute_identity(load_project(old, new).Scenario)


@pytest.mark.parametrize(
    ("old", "new", "expected"),
    [
        ("BONUS = 1.0", "BONUS = 2.0", "script.py:BONUS"),
        ('"speed": 2', '"speed": 3', "script.py:CONFIG.speed"),
        ('"level": 0', '"level": 3', "script.py:CONFIG.level"),
        ("radius=0.1", "radius=0.2", "script.py:ARGUMENTS.radius"),
        ("map.txt", "maze.txt", "script.py:MAP_FILE"),
        ("Random(7)", "Random(8)", "script.py:GENERATOR.random"),
        ("EASY = 1", "EASY = 2", "script.py:Stage.EASY"),
        ("float = 0.5", "float = 0.6", "script.py:Weights.distance"),
        ("[64]", "[32]", "script.py:Weights.__fields__"),
        ("scale=3", "scale=4", "script.py:shape_reward"),
        ("-distance * scale", "distance * scale", "script.py:shape_reward"),
        ("level = 0", "level = 1", "script.py:Scenario.level"),
        ("size = 4", "size = 5", "script.py:Scenario.size"),
        ("a - b", "b - a", "script.py:Scenario.orderings"),
        ("PENALTY = -5", "PENALTY = -6", "script.py:neighbour.PENALTY"),
        ("range(2)", "range(3)", "neighbour.py:Base.parts"),
        ("OFFSET = 10", "OFFSET = 11", "lazy.py:<module>"),
    ],
)
def test_edit_of_dependency_changes_digest(load_project, old, new, expected):
    before = compute_identity(load_project().Scenario)
    after = compute_identity(load_project(old, new).Scenario)
    assert before.digest != after.digest
    assert before.definitions[expected] != after.definitions[expected]


def test_digest_ignores_run_time_state_but_not_configuration(load_project):
    expected = compute_identity(load_project().Scenario).digest
    module = load_project()
    module.Scenario().reset()
    assert compute_identity(module.Scenario).digest == expected
    module.Scenario.size = 5
    assert compute_identity(module.Scenario).digest != expected


def test_variables_changed_while_tracking_are_state(load_project):
    module = load_project()
    expected = compute_identity(module.Scenario).digest
    with track_state([module.Scenario]):
        module.BONUS = 5.0
        module.Scenario.added = True
    assert compute_identity(module.Scenario).digest == expected
    module.CONFIG["speed"] = 9
    assert compute_identity(module.Scenario).digest != expected


def test_assignment_between_runs_sets_the_initial_value_of_state(load_project):
    expected = compute_identity(load_project("BONUS = 1.0", "BONUS = 2.0").Scenario).digest
    module = load_project()
    for initial_bonus in (1.0, 2.0):
        module.BONUS = initial_bonus
        before = compute_identity(module.Scenario).digest
        with track_state([module.Scenario]):
            module.BONUS *= 0.9
            compute_identity(module.Scenario)
        assert compute_identity(module.Scenario).digest == before
    assert before == expected


def test_digest_covers_loaded_code_when_file_is_edited_after_import(load_project):
    old = "-distance * scale"
    new = "distance * scale"
    edited_digest = compute_identity(load_project(old, new).shape_reward).digest
    module = load_project("scale=3):", "scale=3):\n\n\n\n")
    Path(module.__file__).write_text(SCRIPT.replace(old, new))
    assert compute_identity(module.shape_reward).digest != edited_digest


def compute_digests(template, directory, monkeypatch):
    """Return the digests of `root` in three copies of `template`, in which VALUE is 1, again 1, and 2."""
    monkeypatch.setattr(sys, "path", list(sys.path))
    digests = []
    for index, value in enumerate("112"):
        path = directory / f"version_{index}.py"
        path.write_text("import torch\n" + template.replace("VALUE", value))
        digests.append(compute_identity(import_from_file(path, "root")).digest)
    return digests


@pytest.mark.medium
@pytest.mark.parametrize(
    "template",
    [
        "def helper(): return VALUE\nroot = torch.no_grad()(lambda: helper())",
        "class root:\n    _LIMIT_ = VALUE",
        "class root:\n    noise = torch.distributions.Normal(0.0, VALUE)",
        "root = torch.nn.Sequential(torch.nn.LeakyReLU(VALUE))",
        "root = {'speed': VALUE}.get",
        "CONFIG = {'map': __file__, 'speed': 0}\nCONFIG['speed'] = VALUE\ndef root(): return CONFIG['speed']",
        "NOISE = torch.rand(VALUE)\ndef root(): return NOISE",
        "def root(): return NODES\nclass Node: size = VALUE\nNODES = [Node() for _ in range(30)]\n"
        "for node in NODES: node.neighbours = NODES[:]",
        "open(__file__ + '.txt', 'w').write('VALUE')\nBONUS = int(open(__file__ + '.txt').read())\n"
        "def root(): return BONUS",
        "open(__file__ + '.txt', 'w').write('VALUE')\nclass root: layout = open(__file__ + '.txt').read()",
        "CONFIG = dict(gpu=torch.cuda.is_available())\nCONFIG['speed'] = VALUE\ndef root(): return dict(CONFIG)",
        "import argparse\nroot = argparse.Namespace(random_goal=VALUE)",
        "torch.manual_seed(VALUE)\nGOALS = torch.rand(3)\ndef root(): return GOALS",
        "import scipy.stats\nroot = [scipy.stats.norm(0, VALUE)]",
        "import networkx\nroot = [networkx.path_graph(VALUE)]",
        "import numpy\nroot = [(numpy.sin, numpy.cos)[VALUE - 1]]",
        "class Config(dict): __getattr__ = dict.__getitem__\n"
        "root = (lambda config: lambda: config.speed)(Config(speed=VALUE))",
        "import operator\nroot = [operator.itemgetter(VALUE)]",
        "import collections\nroot = [collections.UserList([VALUE])]",
        "class root:\n    radius = 0\n    def shrink(self): self.radius -= 1\nroot.radius = VALUE",
        "LEVEL = 0\ndef root():\n    global LEVEL\n    LEVEL += 1\n"
        "def main():\n    global LEVEL\n    LEVEL = VALUE\nmain()",
        "from vmas.scenarios import transport, wheel\nclass root([transport, wheel][VALUE - 1].Scenario): pass",
    ],
)
def test_digest_is_repeatable_and_depends_on_value(template, tmp_path, monkeypatch):
    first, repeated, edited = compute_digests(template, tmp_path, monkeypatch)
    assert first == repeated != edited


@pytest.mark.parametrize(
    "template",
    [
        "class Config:\n    speed = 1\n    frames = VALUE\ndef root(): return Config.speed",
        "CONFIG = dict(gpu=torch.cuda.is_available(), speed=1, frames=VALUE)\ndef root(): return CONFIG.get('speed')",
        "import argparse, numpy\nARGS = argparse.Namespace(seed=0, frames=VALUE)\n"
        "def set_seed(args): pass\nset_seed(ARGS)\n"
        "GENERATOR = numpy.random.default_rng(ARGS.seed)\ndef root(): return GENERATOR.random()",
        "import collections\nCONFIG = collections.UserDict(speed=1, frames=VALUE)\ndef root(): return CONFIG['speed']",
        "class Flags:\n    def __getattr__(self, name): return dict(speed=1, frames=VALUE)[name]\n"
        "FLAGS = Flags()\ndef root(): return FLAGS.speed",
        "DEVICE = ('cpu', 'cuda:0')[VALUE - 1]\ndef root(): return DEVICE",
    ],
)
def test_unread_member_of_configuration_is_ignored(template, tmp_path, monkeypatch):
    assert len(set(compute_digests(template, tmp_path, monkeypatch))) == 1


def test_paths_derived_from_the_file_do_not_depend_on_the_project_location(tmp_path, monkeypatch):
    template = (
        "import pathlib\nPATHS = [pathlib.Path(__file__).parents[1] / 'maps']\n"
        "class root:\n    maps = PATHS[0]\n    def load(self): return PATHS"
    )
    digests = []
    for name in ("first", "second"):
        (tmp_path / name / "source").mkdir(parents=True)
        digests += compute_digests(template, tmp_path / name / "source", monkeypatch)
    assert len(set(digests)) == 1


class Scaler:
    def __init__(self, factor):
        self.factor = factor
        self.call_count = 0

    def __call__(self, value):
        self.call_count += 1
        return self.factor * value

    def scale(self, value):
        return self(value)


def multiply(factor, value):
    return factor * value


@pytest.mark.parametrize(
    "bind_factor",
    [
        Scaler,
        lambda factor: Scaler(factor).scale,
        lambda factor: partial(multiply, factor),
        lambda factor: partial(multiply, torch.full((3,), factor)),
        lambda factor: lambda value: factor * value,
        lambda factor: lambda value, bound=factor: bound * value,
    ],
)
def test_bound_arguments_are_part_of_identity(bind_factor):
    function = bind_factor(2)
    expected = compute_identity(function).digest
    function(1)
    assert compute_identity(function).digest == expected == compute_identity(bind_factor(2)).digest
    assert compute_identity(bind_factor(3)).digest != expected


def test_partial_reports_function_and_arguments():
    identity = compute_identity(partial(multiply, 2, value="x"))
    assert (identity.file, identity.name) == ("test_code_identity.py", "multiply")
    assert identity.arguments == {"0": "2", "value": "'x'"}


@pytest.mark.medium
def test_digest_is_stable_for_code_from_a_script_a_command_string_and_standard_input(tmp_path):
    program = (
        "import json\nfrom marl.identity import compute_identity\nSCALE = 2\n"
        "class Scenario:\n    def reward(self, x):\n        return SCALE - x\n"
        "print(json.dumps(compute_identity(Scenario).to_json()))\n"
    )
    script = tmp_path / "main.py"
    script.write_text(program)

    def run_python(*arguments, text=None):
        return json.loads(subprocess.check_output([sys.executable, *arguments], input=text, text=True))

    assert run_python("-c", program)["digest"] == run_python(script)["digest"]
    piped = run_python("-", text=program)
    assert piped["file"] == "__main__"
    assert piped == run_python("-", text="# A comment.\n" + program)
    assert piped["digest"] != run_python("-", text=program.replace("SCALE - x", "x - SCALE"))["digest"]
