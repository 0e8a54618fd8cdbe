"""By default, writing an output never loses an existing file."""

import pytest
import torch

import marl
from marl.specs import Box
from tests.support.run_directories import read_all_files
from tests.support.toy_scenarios import Duel


def make_policy(seed):
    torch.manual_seed(seed)
    return marl.Policy("red", Box((1, 3)), Box((1, 2), -1, 1), network=marl.MLP(hidden=()))


def write_policy(path, seed, **options):
    make_policy(seed).save(path, **options)


def write_export(path, seed, **options):
    marl.export(make_policy(seed), path, **options)


def write_video(path, seed, **options):
    marl.render(marl.Task("vmas/simple", max_steps=1), "random", path, seed=seed, size=64, **options)


@pytest.mark.parametrize(
    ("suffix", "write_output"),
    [
        (".safetensors", write_policy),
        pytest.param(".pt2", write_export, marks=pytest.mark.medium),
        pytest.param(".gif", write_video, marks=pytest.mark.medium),
        pytest.param(".mp4", write_video, marks=pytest.mark.medium),
    ],
)
def test_user_file_raises_and_earlier_output_is_backed_up(suffix, write_output, tmp_path):
    path = tmp_path / f"output{suffix}"
    path.write_text("the user's file")
    with pytest.raises(marl.UsageError, match="overwrite=True"):
        write_output(path, seed=0)
    assert read_all_files(tmp_path) == {path: b"the user's file"}

    write_output(path, seed=0, overwrite=True)
    first_content = path.read_bytes()
    write_output(path, seed=0)
    assert read_all_files(tmp_path) == {path: first_content}

    write_output(path, seed=1)
    assert path.read_bytes() != first_content
    assert (tmp_path / f"output.backup-1{suffix}").read_bytes() == first_content


def test_policy_does_not_replace_a_dataset(tmp_path):
    path = tmp_path / "data.safetensors"
    dataset = marl.record(Duel, "random", episodes=1, out=path, compile=False)
    with pytest.raises(marl.UsageError, match="already exists"):
        write_policy(path, seed=0)
    assert marl.Dataset.load(path).digest() == dataset.digest()
