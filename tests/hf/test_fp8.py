"""`fp8=True` on whole models: what runs in FP8, what keeps its dtype, and the copy of frozen weights."""

import copy
import gc
import pickle
from types import SimpleNamespace

import pytest
import torch

from convergence import fp8 as convergence
from convergence import models
from liger_patch import patch, registry, report, unpatch
from liger_patch.hf.modules import trl
from liger_patch.hf.read import fp8 as read_fp8
from liger_patch.testing import targets
from tests.hf.models import assert_same, batch, padded, results, tiny, with_lora
from tests.support import BF16, DEVICE, ON_GPU, exhaustive


def distance(ours, stock):
    """The mean error of the logits and the gradients."""
    names = [name for name, x in stock.items() if x is not None and name != "loss"]
    assert all(ours[name].dtype == stock[name].dtype for name in names)
    return sum((ours[name] - stock[name]).float().norm() / stock[name].float().norm() for name in names) / len(names)


def adapted(layers=1, **options):
    return patch(with_lora(tiny(num_hidden_layers=layers).to(BF16)), fp8=True, strict=True, **options).train()


def logits(model):
    with torch.no_grad():
        return model(batch()["input_ids"], use_cache=False).logits


@pytest.mark.parametrize(
    ("family", "linears", "changes"),
    [
        ("qwen3_5", 15, {"linear_num_value_heads": 16}),
        ("qwen2_moe", 14, {}),
        *exhaustive(("qwen3_5", 11, {}), ("gemma4_text", 31, {"hidden_size_per_layer_input": 16}), ("phi3", 8, {})),
    ],
)
def test_a_model_trains_as_its_reference_and_reports_its_linears(family, linears, changes, launched):
    config = models.config_for(family, models.Sizes(64, 32, 2, 16, 5, experts=2), **changes)
    stock = models.build(config).to(DEVICE).train()
    model = patch(copy.deepcopy(stock), fp8=True, strict=True)
    ours, entry = results(model, padded()), report(model)["fp8"]
    with registry.references_only():
        twin = results(model, padded())
    # A GPU's sums differ in their last bits, and each rounding that this flips spreads.
    assert (noise := distance(twin, results(stock, padded()))) > 0.01
    assert distance(ours, twin) < (2 if ON_GPU else 0.2) * noise
    assert entry.modules == linears and {"fp8_rows", "fp8_transpose"} <= set(launched)
    assert ("no multiple of 16" in str(entry)) == (family == "qwen3_5" and not changes)
    assert ("stacked experts" in str(entry)) == (family in ("qwen2_moe", "gemma4_text"))
    assert_same(model.state_dict(), stock.state_dict(), 0)


def test_without_the_option_nothing_is_cast(launched):
    results(model := patch(patch(tiny(), fp8=True)), batch())
    assert launched and not [name for name in launched if "fp8" in name]
    assert "fp8" not in str(report(model))


@pytest.mark.parametrize("lora", [False, True])
def test_checkpointing_changes_nothing_under_autocast(lora):
    model = tiny(num_hidden_layers=1)
    model = patch(with_lora(model, lora_dropout=0.1) if lora else model, fp8=True, strict=True).train()

    def step():
        torch.manual_seed(0)
        with torch.autocast(DEVICE, BF16):
            return results(model, batch())

    plain = step()
    model.gradient_checkpointing_enable()
    assert_same(step(), plain)
    assert report(model)["fp8"].modules == 7


@pytest.mark.parametrize("activation_memory", ["auto", "offload"])
def test_keeping_or_offloading_activations_changes_nothing(activation_memory):
    model, twin = adapted(3, activation_memory=activation_memory), adapted(3)
    model.gradient_checkpointing_enable()
    assert_same(results(model, batch()), results(twin, batch()))
    assert report(model)["fp8"].modules == 21 and report(model)["activation_memory"].modules


def _in_place(model):
    with torch.no_grad():  # one number, which no sample holds
        model.get_decoder().layers[0].mlp.up_proj.weight[0, -1] = 3


def _through_data(model):
    model.get_decoder().layers[0].mlp.down_proj.weight.data.mul_(1.5)


def _loaded(model):
    model.load_state_dict({name: x.flip(0) for name, x in model.state_dict().items()})


def _merged(model):
    model.merge_adapter()


@pytest.mark.parametrize("change", [_in_place, _through_data, _loaded, _merged])
def test_frozen_weights_are_cast_again_once_they_change(change):
    before = logits(model := adapted())
    change(model)
    after = logits(model)
    assert torch.equal(after, logits(pickle.loads(pickle.dumps(model))))  # which starts without a copy
    assert not torch.equal(after, before)


def test_one_copy_serves_with_and_without_adapters_and_goes_with_the_patch(launched):
    gc.collect()
    others = set(read_fp8._copies)
    before = logits(model := adapted())
    with model.disable_adapter():
        logits(model)
    own = [each for key, each in read_fp8._copies.items() if key not in others]
    assert len(own) == 4 and launched.count("fp8_refresh") == 14
    own[0].buffers[1].mul_(2)  # which a second cast would put right
    assert not torch.equal(logits(model), before)
    del own
    unpatch(model)
    gc.collect()
    assert set(read_fp8._copies) <= others


def test_weights_that_start_to_train_lose_their_copy(launched):
    results(model := adapted(), batch())
    model.requires_grad_(True)
    launched.clear()
    assert all(each is not None for each in results(model, batch()).values())
    assert "fp8_rows" in launched and "fp8_refresh" not in launched


def test_graphs_give_the_same_and_see_changed_weights(replays):
    model, twin = adapted(), adapted(cuda_graphs=False)
    for step, change in enumerate([None, None, _through_data, _in_place]):
        inputs = padded((14, 5 + step, 9))
        for each in (model, twin) if change else ():
            change(each)
        # The changes are far larger than what a GPU's other tiles for the filled batch can do.
        assert distance(results(model, inputs), results(twin, inputs)) < 0.05
    assert replays == ["forward", "backward"] * 3


def test_decoding_keeps_its_dtype(launched):
    model, prompt = patch(tiny(), fp8=True, strict=True).eval(), batch()["input_ids"]
    settings = {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(model.generate(prompt, **settings), tiny().generate(prompt, **settings))
    assert launched and not [name for name in launched if "fp8" in name]
    assert "as decoding does" in str(report(model)["fp8"])


def test_the_report_says_what_is_not_in_fp8(backend):
    model = patch(with_lora(tiny(), use_dora=True, target_modules=["q_proj"]), fp8=True)
    model.get_decoder().layers[1].mlp.up_proj.register_forward_hook(lambda *_: None)
    results(model, batch())
    entry = report(model)["fp8"]
    assert entry.modules == 4 and "DoRA" in entry.notes[0] and "1 layers left alone" in entry.notes[1]
    backend("torch")
    assert report(model)["fp8"].modules == 0
    with pytest.raises(RuntimeError, match="fp8 is left alone: it needs the fused layer"):
        patch(tiny(), fp8=True, rope=False, strict=True)


def test_a_reference_pass_is_rounded_as_the_policy_is_under_dora():
    model = patch(with_lora(tiny(), use_dora=True, target_modules=["q_proj"]), fp8=True)
    logits(model)
    linears = report(model)["fp8"].modules
    with model.disable_adapter():
        logits(model)
        assert report(model)["fp8"].modules == linears == 8


@pytest.mark.parametrize(("policy", "reference"), [(True, True), (True, False), (False, True)])
def test_a_trainer_is_warned_of_a_reference_that_is_rounded_otherwise(policy, reference, caplog):
    trl.warn_of_unpatched(SimpleNamespace(model=patch(tiny(), fp8=policy), ref_model=patch(tiny(), fp8=reference)))
    assert ("patch both with the same fp8" in caplog.text) == (policy != reference)


@pytest.mark.parametrize("target", ["sm_80", "gfx942"])
def test_a_gpu_without_fp8_raises(target, backend):
    stock, moved = tiny(), patch(tiny(), fp8=True)
    backend("triton")
    with targets.pretending(target):
        with pytest.raises(RuntimeError, match="sm_89 or later"):
            patch(stock, fp8=True)
        with pytest.raises(RuntimeError, match="sm_89 or later"):
            report(moved)
    assert "not patched" in str(report(stock))


@pytest.mark.exhaustive
@pytest.mark.skipif(ON_GPU, reason="`make test-convergence` runs it there")
def test_training_converges_and_a_planted_fault_does_not():
    assert not convergence.problems("random", convergence.jobs("cpu")["random"])
