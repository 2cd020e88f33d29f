import importlib.util
import json
import re

import pytest
from helpers import launch


@pytest.mark.parametrize("framework", ["accelerate", "lightning"])
def test_a_transformers_model_has_the_losses_that_it_has_on_gloo(framework):
    if not all(map(importlib.util.find_spec, ("transformers", framework))):
        pytest.skip(f"needs transformers and {framework}")

    def train(backend):
        program, hidden = (
            ("tests/support/frameworks.py", framework, backend),
            {"CUDA_VISIBLE_DEVICES": ""},
        )
        done = launch(2, *program, preload="transformers.modeling_utils", env=hidden)
        return json.loads(re.findall(r"result: (.*)", done.stdout)[0])

    (ours, our_calls), (theirs, calls_under_gloo) = train("mscc"), train("gloo")
    assert len(ours) == 12 and ours[-1] < ours[0] and ours == theirs
    assert our_calls > 24 and calls_under_gloo == 0
