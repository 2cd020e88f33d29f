"""The examples check their own results. Three ranks are more than some machines have GPUs."""

import pytest
from helpers import launch, torchrun


@pytest.mark.parametrize("example", ["ddp_transformer", "fsdp2"])
def test_training_matches_one_process(device, example):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    output = launch(3, f"examples/{example}.py", preload="torch._dynamo", env=hidden).stdout
    assert f"3 ranks on {device}" in output and "the weights match" in output


@pytest.mark.gpu
def test_every_replay_of_the_inference_example_goes_direct():
    output = torchrun(4, "examples/graph_inference.py").stdout
    assert "{'one_shot': 0, 'two_shot': 0, 'direct': 20, 'staged': 0}" in output


@pytest.mark.gpu
def test_tensor_parallel_decoding_matches_one_process():
    assert (
        "32 replayed steps on 3 ranks match"
        in torchrun(3, "examples/tensor_parallel_decoding.py").stdout
    )


@pytest.mark.kills
def test_training_resumes_after_a_rank_is_killed(device, tmp_path):
    hidden = {"CUDA_VISIBLE_DEVICES": ""} if device == "cpu" else {}
    command = ("--max-restarts=1", "examples/restart.py", tmp_path / "weights.pt")
    output = torchrun(2, *command, env=hidden).stdout
    assert "resuming at step 20" in output
    assert f"the weights are those of an undisturbed run, on {device}" in output
