"""`torch.compile` and `torch.jit.trace` as training scripts use it.

The layouts of a whole graph are in tests/hf/test_patching.py.
"""

import pytest
import torch

from liger_patch import patch, report
from tests.hf.models import assert_same, batch, each_family, gradients, padded, tiny, with_lora
from tests.stacks.common import SINGLE_OPS, assert_same_run, small, trained, trainer_for, watch


@pytest.fixture(autouse=True)
def fresh_compiler():
    torch.compiler.reset()


def step(model, run, length=14):
    model.zero_grad()
    tokens = batch()["input_ids"][:, :length].clone(memory_format=torch.contiguous_format)
    torch._dynamo.maybe_mark_dynamic(tokens, 1)
    loss = run(input_ids=tokens, labels=tokens, use_cache=False).loss
    loss.backward()
    return {"loss": loss.detach()} | gradients(model)


# Inductor needs a C++ compiler and a minute on a CPU.
@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.gpu)])
def test_one_graph_with_lora_serves_every_length(compiler, launched):
    model, stock = (with_lora(each, target_modules=["v_proj"]) for each in (patch(small()), small()))
    compiled = torch.compile(model, fullgraph=True, backend=compiler)
    assert_same(step(model, compiled), step(stock, stock))
    # Inductor may add conditions of its own on the length.
    with torch.compiler.set_stance("default" if compiler == "inductor" else "fail_on_recompile"):
        assert_same(step(model, compiled, 9), step(stock, stock, 9))
    assert set(launched) >= {*SINGLE_OPS, "attention_dkv"}


def test_layers_compiled_one_by_one_keep_the_fused_loss():
    model, stock = patch(small()), small()
    for layer in model.model.layers:
        layer.compile(fullgraph=True, backend="aot_eager")
    with watch() as seen:
        ours = step(model, model)
    assert_same(ours, step(stock, stock))
    assert seen.losses and not seen.logits and seen.kernels >= SINGLE_OPS


def test_trainers_switch_with_checkpointing(tmp_path, launched, monkeypatch):
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "no")  # restored afterwards, whatever Trainer sets
    # Or the switch would also turn TF32 on, for the rest of the process. accelerate does so too.
    monkeypatch.setattr("transformers.training_args.is_torch_tf32_available", lambda: False)
    changes = {"max_steps": 1, "gradient_checkpointing": True}
    stock, graphs = trained(trainer_for(small(), tmp_path, **changes)), torch._dynamo.utils.counters["stats"]
    before = graphs["unique_graphs"]
    trainer = trainer_for(patch(small()), tmp_path, torch_compile_backend="aot_eager", **changes)
    torch.backends.cuda.matmul.allow_tf32 = False
    ours = trained(trainer)
    assert_same_run(ours, stock)
    assert graphs["unique_graphs"] > before and {"rms_norm_backward", "glu_backward"} <= set(launched)


class LossAndLogits(torch.nn.Module):
    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, input_ids, attention_mask, labels):
        output = self.model(input_ids, attention_mask, labels=labels, use_cache=False)
        return output.loss, output.logits * attention_mask[..., None]


@each_family
@pytest.mark.filterwarnings("ignore")
def test_a_trace_serves_other_tokens_masks_and_labels(family, launched):
    stock, model = tiny(family), patch(tiny(family), strict=True)
    example, other = ([*inputs.values()][:3] for inputs in (padded((14, 5, 9)), padded((3, 14, 11), "left")))
    traced = torch.jit.trace(LossAndLogits(model), example, check_trace=False)
    assert "torch.jit.trace" in str(report(model)) and not launched
    assert_same(*(dict(enumerate(each(*other))) for each in (traced, LossAndLogits(stock))))
