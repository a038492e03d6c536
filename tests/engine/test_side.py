"""A block from outside the engine, as docs/architecture.md shows it: one side input, and one side output."""

from dataclasses import replace
from typing import NamedTuple

import pytest
import torch

from liger_patch.engine.call import reference
from liger_patch.engine.graphs import ForwardPass, TrainingGraphs
from liger_patch.engine.layer import Layer, Step
from liger_patch.engine.linear import Dense, Group
from tests.engine.layers import KINDS, assert_matches_its_reference, layer
from tests.hf.conftest import replays  # noqa: F401
from tests.support import FP32, randn


class Gate(NamedTuple):
    """`linear(x) * embedding`, with the linear's output handed out as "scores"."""

    linear: Group

    @property
    def groups(self):
        return (self.linear,)

    @property
    def names(self):
        return *self.linear.names, "embedding"

    def check(self, run, hidden):
        self.linear.check(run, hidden)

    def forward(self, run, x):
        scores = run.outputs["scores"] = run.save("scores", self.linear.forward(run, x))
        return lambda: scores * run.tensors["embedding"]

    def backward(self, run, dy, needs_input):
        run.gradients["embedding"] = dy * run.saved.pop("scores")
        return self.linear.backward(run, dy * run.tensors["embedding"] + run.output_gradients.get("scores", 0))

    def reference(self, run, x):
        run.outputs["scores"] = self.linear.reference(run, x)
        return run.outputs["scores"] * run.tensors["embedding"]


def gated(length=7):
    x, call = layer(FP32, **KINDS["granite"], hidden=16, length=length)
    steps = (*call.layer.steps, Step(None, Gate(Group((Dense("scorer"),)))))
    parameters, inputs = call.parameters | {"scorer": randn(16, 16, scale=0.25)}, {"embedding": randn(2 * length, 16)}
    return x, replace(call, layer=Layer(steps), parameters=parameters, inputs=inputs, outputs=("scores", "keys"))


@pytest.mark.parametrize("recompute", [False, True])
def test_its_inputs_and_outputs_get_their_gradients(recompute):
    x, call = gated()
    assert_matches_its_reference(x, replace(call, recompute=recompute))


def test_on_graphs_one_layers_output_feeds_the_next(replays):  # noqa: F811
    graphs, (x, call) = TrainingGraphs(), gated()

    def gradients(run_layer):
        out, side = run_layer(x, call)
        out, again = run_layer(out.tanh(), replace(call, inputs={"embedding": side["scores"]}))
        loss = out.square().sum() + side["keys"].sin().sum() + again["scores"].sum()
        return loss, torch.autograd.grad(loss, [x, *call.inputs.values(), *call.parameters.values()])

    for _ in range(3):
        forward = ForwardPass(graphs)
        found = gradients(forward.run_layer)
        forward.end()
        torch.testing.assert_close(found, gradients(reference), rtol=1e-3, atol=1e-3)
    assert replays == ["forward", "backward"] * 2
