import copy
import io

import pytest
import torch
import torch.nn.functional as F
from peft import LoraConfig, get_peft_model
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainingArguments

from liger_patch import patch, report, unpatch
from liger_patch.hf.modules import lazy_logits
from tests.hf.models import VOCABULARY, assert_as_stock, assert_same, batch, results, tiny
from tests.support import DEVICE, ON_GPU, exhaustive


@pytest.fixture
def computed(monkeypatch):
    """One entry for each time that the full logits were formed."""
    times, dense = [], lazy_logits._dense

    def counted(hidden, weight, *rest):
        times.extend([1] * (len(weight) == VOCABULARY))  # and not the tiny model of the check before patching
        return dense(hidden, weight, *rest)

    monkeypatch.setattr(lazy_logits, "_dense", counted)
    return times


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_logits_are_formed_once_and_only_when_read(family, computed):
    output = patch(tiny(family))(**batch())
    output.loss.backward()
    assert output.logits.float().detach().shape == (2, 14, VOCABULARY) and not computed
    assert output.logits.argmax(-1).shape == output.logits.sum(-1).shape and len(computed) == 1


def test_labels_by_position_are_fused_too():
    tokens = batch()["input_ids"]
    assert isinstance(patch(tiny())(tokens, None, None, None, None, tokens).logits, lazy_logits.LazyLogits)


class Doubled(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x * 2)
    backward = staticmethod(lambda ctx, upstream: upstream * 2)


class Reversed(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x)
    backward = staticmethod(lambda ctx, upstream: -upstream)


def read_first_without_grad(logits):
    with torch.no_grad():
        logits.max()
    return logits


def edited(logits):
    logits[..., 3] = 0
    logits /= 2
    return logits


USES = {
    "plain": lambda logits: logits,
    "scaled": lambda logits: 0.5 * logits.float() / 3,
    "read first without grad": read_first_without_grad,
    "in a custom function": Doubled.apply,
    "passed through a custom function": lambda logits: Reversed.apply(logits) * 2,
    "edited in place": edited,
    "edited through float()": lambda logits: (edited(logits.float()), logits)[1],
    "detached": lambda logits: logits.detach() * 2,
    "made a leaf": lambda logits: logits.detach().requires_grad_() * 2,
    "sliced": lambda logits: logits[:, :-1].contiguous(),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("family", ["gemma2", *exhaustive("llama")])
def test_a_second_loss_on_the_logits(family, use):
    assert_as_stock(tiny(family), loss_of=lambda output: output.loss + USES[use](output.logits).square().mean())


def test_a_hook_on_the_logits_sees_what_flows_back_through_them():
    def loss_of(output):
        output.logits.register_hook(lambda gradient: 3 * gradient)
        return (output.logits / 2).square().mean()

    assert_as_stock(tiny(), loss_of=loss_of)


def test_logits_leave_torch_and_survive_inference_mode():
    with torch.inference_mode():
        model = patch(tiny())
        expected, file = tiny()(**batch()).logits, io.BytesIO()
        torch.save(model(**batch()).logits, file)
        file.seek(0)
        copies = [
            torch.load(file),
            copy.deepcopy(model(**batch()).logits),
            torch.tensor(model(**batch()).logits.tolist()),
        ]
        copies.append(torch.from_numpy(model(**batch()).logits.cpu().numpy()))
    assert_same({i: x.to(DEVICE) for i, x in enumerate(copies)}, dict.fromkeys(range(4), expected))


CHANGES = {
    "AdamW": lambda model: torch.optim.AdamW(model.parameters()).step(),
    "fused AdamW": lambda model: torch.optim.AdamW(model.parameters(), fused=True).step(),
    "one element through .data": lambda model: model.lm_head.weight.data[7, 3].add_(1e-4),
}


@pytest.mark.parametrize("change", CHANGES)
def test_logits_read_too_late_raise_and_name_the_option(change):
    model = patch(tiny())
    late, early = model(**batch()), model(**batch())
    late.loss.backward()
    values = early.logits.clone()
    CHANGES[change](model)
    assert torch.equal(early.logits, values)
    with pytest.raises(RuntimeError, match="fused_linear_cross_entropy=False"):
        late.logits.sum()


def test_logits_outlast_a_cast_of_the_model():
    model = patch(tiny())
    logits = model(**batch()).logits
    model.half()
    assert_same({"logits": logits}, {"logits": tiny()(**batch()).logits})


def test_what_lazy_logits_cannot_do_raises():
    with pytest.raises(RuntimeError, match="cannot change shape in place"):
        patch(tiny())(**batch()).logits.unsqueeze_(0)
    with pytest.raises(RuntimeError, match="fused_linear_cross_entropy=False"):
        patch(tiny())(**batch()).logits.retain_grad()


@pytest.mark.parametrize(
    "extras",
    [{"num_items_in_batch": 37}, {"num_items_in_batch": torch.tensor(37)}, {"ignore_index": 5}, {"return_dict": True}],
)
def test_the_losss_keywords(extras):
    assert_as_stock(tiny(), batch() | extras, loss_of=lambda output: 0.25 * output.loss)


def test_shifted_labels_with_kept_logits():
    inputs = batch()
    assert_as_stock(tiny(), inputs | {"shift_labels": inputs["labels"][:, :4].contiguous(), "logits_to_keep": 4})


def test_every_label_ignored():
    inputs = batch() | {"labels": torch.full((2, 14), -100, device=DEVICE)}
    assert_as_stock(tiny(), inputs | {"num_items_in_batch": 37})
    for count in (None, torch.tensor(0)):  # Trainer passes the second
        model = patch(tiny())
        loss = model(**inputs, num_items_in_batch=count).loss
        loss.backward()
        assert loss.isnan() and not any(parameter.grad.any() for parameter in model.parameters())


def test_a_label_outside_the_vocabulary_raises():
    with pytest.raises(IndexError, match="labels holds 64"):
        patch(tiny())(**batch() | {"labels": torch.full((2, 14), VOCABULARY, device=DEVICE)})


def with_lora(model, **options):
    torch.manual_seed(2)
    return get_peft_model(model, LoraConfig(r=4, init_lora_weights=False, task_type="CAUSAL_LM", **options))


@pytest.mark.parametrize("patch_first", [True, False])
def test_dora_on_the_head_takes_full_logits(patch_first):
    options = {"target_modules": ["q_proj", "lm_head"], "use_dora": True}
    model = with_lora(patch(tiny()), **options) if patch_first else patch(with_lora(tiny(), **options))
    assert_as_stock(with_lora(tiny(), **options), patched=model)
    assert report(model)["loss"].op == "cross_entropy"


def replace_forward(model):
    model.lm_head.forward = lambda hidden: F.linear(hidden, model.lm_head.weight).tanh()


def add_bias(model):
    model.lm_head.bias = torch.nn.Parameter(torch.linspace(-1, 1, VOCABULARY, device=DEVICE))


MEDDLING = {
    "a hook on the head": lambda m: m.lm_head.register_forward_hook(lambda _, args, out: out * 2),
    "a pre-hook on the head": lambda m: m.lm_head.register_forward_pre_hook(lambda _, args: args[0] + 1),
    "a backward hook on the head": lambda m: m.lm_head.register_full_backward_hook(lambda _, into, out: (into[0] * 3,)),
    "the head's forward": replace_forward,
    "a parametrized head": lambda m: torch.nn.utils.parametrizations.weight_norm(m.lm_head),
    "a bias on the head": add_bias,
    "a loss function": lambda m: setattr(m, "loss_function", lambda logits, **_: logits.square().mean()),
    "a hook on the activation": lambda m: m.model.layers[0].mlp.act_fn.register_forward_hook(lambda _, a, out: out + 1),
    "another activation": lambda m: setattr(m.model.layers[0].mlp, "act_fn", torch.nn.Tanh()),
    "a hook on a norm": lambda m: m.model.norm.register_forward_hook(lambda _, args, out: out * 2),
}


@pytest.mark.parametrize("meddle", MEDDLING)
def test_what_is_done_to_a_module_after_patching_takes_effect(meddle):
    stock, patched = tiny(), patch(tiny())
    for model in (stock, patched):
        MEDDLING[meddle](model)
    assert_as_stock(stock, patched=patched)


def test_trainer_with_accumulation_and_metrics(tmp_path, computed):
    rows = [
        {"input_ids": row, "labels": row.masked_fill(row < 20, -100)} for row in torch.randint(2, VOCABULARY, (8, 14))
    ]
    steps = {"max_steps": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 2, "optim": "sgd"}
    arguments = TrainingArguments(tmp_path, learning_rate=0.5, save_strategy="no", use_cpu=not ON_GPU, **steps)

    def outcome(model):
        trainer = Trainer(model, arguments, train_dataset=rows, eval_dataset=rows)
        numbers = [trainer.train().training_loss, trainer.evaluate()["eval_loss"]]
        assert not computed
        trainer.compute_metrics = lambda prediction: {"spread": prediction.predictions.std()}
        return {"numbers": torch.tensor([*numbers, trainer.evaluate()["eval_spread"]])} | model.state_dict()

    stock = outcome(tiny("gemma2"))
    assert_same(outcome(patch(tiny("gemma2"))), stock)


@pytest.mark.skipif(ON_GPU, reason="gloo serves the CPU")
@pytest.mark.parametrize("reshard", [False, True])
def test_fsdp(reshard, tmp_path, request, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/store", world_size=1, rank=0)
    request.addfinalizer(torch.distributed.destroy_process_group)
    model, mesh = patch(tiny()), init_device_mesh(DEVICE, (1,))
    for unit in (*model.model.layers, model):
        fully_shard(unit, mesh=mesh, reshard_after_forward=reshard)
    output, stock = model(**batch()), results(tiny(), batch())
    ours = {"loss": output.loss.detach(), "logits": output.logits.detach().clone()}
    output.loss.backward()
    assert_same(ours | {name: p.grad.full_tensor() for name, p in model.named_parameters()}, stock)
    assert isinstance(output.logits, lazy_logits.LazyLogits)
    assert "own forward" not in str(report(model))
    assert unpatch(model)(**batch()).logits.grad_fn.name() != "_DeferBackward"
