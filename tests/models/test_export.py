"""Exported policies act like the originals, including in a process that cannot import marl."""

import json
import pickle
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
from torch import nn

import marl
from marl.models.export import get_signature
from marl.specs import Box, Composite, Discrete, MultiDiscrete, Spec, get_nested
from tests.support.user_networks import CountingNetwork

VECTOR_OBSERVATION = Box((3, 5), -20, 60)
BOX_ACTION = Box((3, 2), [-1, 0], [1, 2])
IMAGE = Box((3, 12, 10, 3), low=0, high=255, dtype=torch.uint8)
NESTED_OBSERVATION = Composite(
    {"position": VECTOR_OBSERVATION, "sensors": Composite({"image": IMAGE, "word": Discrete(3, 4)})}
)
NESTED_ACTION = Composite({"move": BOX_ACTION, "say": Composite({"a": Discrete(3, 7), "b": MultiDiscrete(3, [2, 5])})})
BATCH_SIZES = (1, 64)


class PolicyConfig(NamedTuple):
    observation_spec: Spec
    action_spec: Spec
    share_parameters: bool
    has_mask: bool


CONFIGS = {
    "shared": PolicyConfig(VECTOR_OBSERVATION, BOX_ACTION, share_parameters=True, has_mask=False),
    "one_agent": PolicyConfig(Box((1, 5)), Discrete(1, 7), share_parameters=False, has_mask=True),
    "nested": PolicyConfig(NESTED_OBSERVATION, NESTED_ACTION, share_parameters=False, has_mask=True),
}
RUNTIME_SCRIPTS = {
    ".pt2": """
import functools, pickle, sys
sys.modules.update(marl=None, tensordict=None)
import torch
from torch.utils._pytree import tree_leaves, tree_map
load = functools.cache(lambda path: torch.export.load(path).module())
def act(path, nested_inputs, named_inputs):
    return [tensor.numpy() for tensor in tree_leaves(load(path)(*tree_map(torch.from_numpy, nested_inputs)))]
""",
    ".onnx": """
import pickle, sys
sys.modules.update(marl=None, tensordict=None, torch=None, onnx=None)
import onnxruntime
def act(path, nested_inputs, named_inputs):
    return onnxruntime.InferenceSession(path).run(None, named_inputs)
""",
}
SCRIPT_MAIN = "pickle.dump([act(*request) for request in pickle.load(sys.stdin.buffer)], sys.stdout.buffer)"


def make_policy(config):
    torch.manual_seed(0)
    network = marl.MLP((16, 8), share_parameters=config.share_parameters)
    policy = marl.Policy("red", config.observation_spec, config.action_spec, network=network)
    policy.encoder.update(config.observation_spec.rand(50))
    return policy


def convert_to_numpy(value):
    if isinstance(value, torch.Tensor):
        return value.numpy()
    return {key: convert_to_numpy(item) for key, item in value.items()}


class ExportedPolicy(NamedTuple):
    config: PolicyConfig
    policy: marl.Policy
    path: Path


@pytest.fixture(
    scope="module",
    params=[
        # The nested policy has every type of observation and action.
        pytest.param(
            (name, suffix), id=name + suffix, marks=pytest.mark.medium if name == "nested" else pytest.mark.slow
        )
        for name in CONFIGS
        for suffix in RUNTIME_SCRIPTS
    ],
)
def exported(request, tmp_path_factory):
    name, suffix = request.param
    config = CONFIGS[name]
    policy = make_policy(config)
    path = marl.export(policy, tmp_path_factory.mktemp("export") / f"team{suffix}", mask=config.has_mask)
    return ExportedPolicy(config, policy, path)


def test_exported_actions_match_policy_without_marl(exported):
    config, policy, path = exported
    input_specs, _ = get_signature(policy, config.has_mask)
    requests = []
    expected = []
    for batch_size in BATCH_SIZES:
        observation = config.observation_spec.rand(batch_size)
        masks = [torch.rand(batch_size, *input_specs["mask"].shape) < 0.6] if config.has_mask else []
        leaves = [get_nested(observation, key) for key, _ in config.observation_spec.leaves()]
        nested_inputs = [convert_to_numpy(value) for value in (observation, *masks)]
        named_inputs = dict(zip(input_specs, map(convert_to_numpy, [*leaves, *masks]), strict=True))
        requests.append((str(path), nested_inputs, named_inputs))
        action = policy.act(observation, *masks)
        expected.append([get_nested(action, key).numpy() for key, _ in config.action_spec.leaves()])

    command = [sys.executable, "-c", RUNTIME_SCRIPTS[path.suffix] + SCRIPT_MAIN]
    process = subprocess.run(command, input=pickle.dumps(requests), stdout=subprocess.PIPE, check=True)
    torch.testing.assert_close(pickle.loads(process.stdout), expected, atol=1e-6, rtol=0)


def test_exported_file_contains_no_local_paths(exported):
    for directory in (Path(marl.__file__).parent, Path(torch.__file__).parent, exported.path.parent):
        assert bytes(directory) not in exported.path.read_bytes()


def test_exported_file_describes_its_spaces(exported):
    action_spec = exported.config.action_spec
    if exported.path.suffix == ".pt2":
        metadata = {"spaces.json": ""}
        torch.export.load(exported.path, extra_files=metadata)
    else:
        import onnx

        model = onnx.load(exported.path)
        metadata = {entry.key: entry.value for entry in model.metadata_props}
        expected_names = ["action.move", "action.say.a", "action.say.b"] if action_spec is NESTED_ACTION else ["action"]
        assert [output.name for output in model.graph.output] == expected_names
        tensors = [*model.graph.input, *model.graph.output]
        assert {tensor.type.tensor_type.shape.dim[0].dim_param for tensor in tensors} == {"batch"}
    spaces = json.loads(metadata["spaces.json"])
    assert spaces["group"] == "red"
    assert spaces["action"] == action_spec.to_json()


@pytest.mark.slow
@pytest.mark.parametrize(("suffix", "share_parameters"), [(".pt2", False), (".onnx", True)])
def test_recurrent_export_takes_and_returns_hidden_state(suffix, share_parameters, tmp_path):
    import onnxruntime

    network = marl.MLP((7,), share_parameters=share_parameters)
    policy = marl.Policy("red", VECTOR_OBSERVATION, BOX_ACTION, network=network, memory=6)
    path = marl.export(policy, tmp_path / f"team{suffix}")
    runtime = torch.export.load(path).module() if suffix == ".pt2" else onnxruntime.InferenceSession(path)
    hidden_state = torch.zeros(4, 3, 6)
    for observation in torch.randn(3, 4, 3, 5):
        if suffix == ".pt2":
            action, hidden_state = runtime(observation, hidden_state)
        else:
            inputs = {"observation": observation.numpy(), "memory": hidden_state.numpy()}
            action, hidden_state = map(torch.from_numpy, runtime.run(["action", "next_memory"], inputs))
        torch.testing.assert_close(action, policy.act(observation))


@pytest.mark.medium
def test_user_network_is_exported_in_eval_mode_and_not_modified(tmp_path):
    def make_dropout_network(inputs, outputs, agents):
        return nn.Sequential(nn.Dropout(0.5), nn.Linear(inputs, outputs))

    policy = marl.Policy("red", VECTOR_OBSERVATION, BOX_ACTION, network=make_dropout_network)
    module = torch.export.load(marl.export(policy, tmp_path / "team.pt2")).module()
    assert policy.training
    assert all(parameter.requires_grad for parameter in policy.parameters())
    observation = VECTOR_OBSERVATION.rand(7)
    assert torch.equal(module(observation), policy.eval().act(observation))


def test_network_that_changes_python_state_raises(tmp_path):
    policy = marl.Policy("red", VECTOR_OBSERVATION, BOX_ACTION, network=CountingNetwork)
    with pytest.raises(marl.UsageError, match=r"changes the attribute network\.call_count"):
        marl.export(policy, tmp_path / "team.pt2")


@pytest.mark.medium
def test_data_dependent_branch_raises_and_keeps_existing_file(tmp_path):
    class BranchingNetwork(nn.Linear):
        def __init__(self, inputs, outputs, agents):
            super().__init__(inputs, outputs)

        def forward(self, features):
            return super().forward(features if features.sum() > 0 else -features)

    path = tmp_path / "team.pt2"
    path.write_text("old")
    with pytest.raises(marl.UsageError, match="must not branch"):
        marl.export(marl.Policy("red", VECTOR_OBSERVATION, BOX_ACTION, network=BranchingNetwork), path)
    assert path.read_text() == "old"
    assert list(tmp_path.iterdir()) == [path]


def test_invalid_arguments_raise_errors_that_name_the_fix(tmp_path, monkeypatch):
    policy = make_policy(CONFIGS["shared"])
    with pytest.raises(marl.UsageError, match=r"'\.pt2', '\.onnx'"):
        marl.export(policy, tmp_path / "team.pt")
    with pytest.raises(marl.UsageError, match="no discrete actions"):
        marl.export(policy, tmp_path / "team.pt2", mask=True)
    with pytest.raises(marl.UsageError, match=r"run\.policies\[group\]"):
        marl.export(tmp_path, tmp_path / "team.pt2")
    monkeypatch.setitem(sys.modules, "onnxscript", None)
    with pytest.raises(marl.UsageError, match=r"pip install .*\[onnx\]"):
        marl.export(policy, tmp_path / "team.onnx")
