"""Gradients are lost, tensors are overwritten, or the outputs break their contract: other ways to drive autograd."""

import concurrent.futures
import contextlib
import copy

import pytest
import torch
import torch.nn.functional as F
from torch.autograd import forward_ad
from torch.func import functional_call
from torch.utils.checkpoint import checkpoint

from liger_patch import patch
from tests.faults.twins import assert_same_or_refused, captured, inputs, layer, patched_model, stock_model
from tests.hf.models import VOCABULARY, assert_as_accurate_as_stock, assert_same, batch, gradients, padded, results
from tests.support import BF16, DEVICE, FP16


def real(x):
    return x[inputs()["attention_mask"].bool()]


def trained(model):
    return {name: x for name, x in model.named_parameters() if x.requires_grad}


def embedded(model, **changes):
    x = model.get_input_embeddings()(inputs()["input_ids"]).detach().requires_grad_()
    return x, model(**inputs(input_ids=None, inputs_embeds=x, **changes))


def some_inputs(model):
    model(**inputs()).loss.backward(inputs=list(trained(model).values())[3:6])


def saliency(model):
    x, output = embedded(model)
    return {"x": torch.autograd.grad(output.loss, x)[0]}


def a_frozen_model(model):
    return [saliency(model.requires_grad_(False)) for _ in range(2)][1]


def kept_gradients(model):
    first = torch.autograd.grad(model(**inputs()).loss, list(trained(model).values())[1])
    model(**inputs()).loss.backward()
    before = gradients(model)
    model.zero_grad()
    model(**padded((3, 14, 9))).loss.backward()
    return {f"kept {name}": x for name, x in before.items()} | {"first": first[0]}


def kept_outputs(model):
    (x, first), hidden = embedded(model), model.get_decoder()(batch()["input_ids"], use_cache=False)[0]
    (first.loss + hidden.sum()).backward()
    embedded(model, labels=inputs()["labels"].clamp(max=9))[1].loss.backward()
    return {"loss": first.loss, "logits": real(first.logits), "hidden": hidden, "x": x.grad}


def gradients_edited_in_place(model):
    for keep in (True, False):
        model(**inputs()).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.1)
        for parameter in list(trained(model).values())[::2] if keep else ():
            parameter.grad.zero_()


def backward_in_another_order(model):
    losses = [model(**padded(lengths)).loss for lengths in ((12, 5, 9), (3, 4), (14, 14, 7))]
    for index in (1, 0, 2):
        (losses[index] * (index + 1)).backward()


def other_passes_before_backward(model):
    loss = model(**inputs()).loss
    with torch.inference_mode():
        model(**batch())
    with torch.no_grad(), getattr(model, "disable_adapter", contextlib.nullcontext)():
        teacher = model(**batch()).loss
    model.eval().generate(batch()["input_ids"], max_new_tokens=2)
    (loss * teacher).backward()


def inference_mode_first(model):
    with torch.inference_mode():
        model.eval().train()(**inputs())
    model(**inputs()).loss.backward()


def a_refilled_batch(model):
    call = inputs()
    call["position_ids"] = torch.arange(14, device=DEVICE).repeat(3, 1)
    output = model(**call)
    for name in ("attention_mask", "position_ids", "labels"):
        call[name].fill_(1)
    output.loss.backward()
    return {"logits": real(output.logits)}


def a_loss_edited_in_place(model):
    loss = model(**inputs()).loss
    loss /= 4
    loss.backward()


def frozen_before_backward(model):
    loss = model(**inputs()).loss
    layer(model).mlp.requires_grad_(False)
    loss.backward()


def optimizer_in_backward(model):
    def update(parameter):
        parameter.detach().sub_(parameter.grad, alpha=0.1)
        parameter.grad = None

    for parameter in trained(model).values():
        parameter.register_post_accumulate_grad_hook(update)
    for _ in range(2):
        model(**inputs()).loss.backward()
    return {f"new {name}": x for name, x in trained(model).items()}


def functional(model):
    for factor in (0.9, 0.8, 0.7):  # computed weights, which may well get the addresses of the last
        weights = {name: factor * x if x.dim() == 2 else x for name, x in trained(model).items()}
        functional_call(model, weights, (), inputs()).loss.backward()


def functional_with_norms(model):
    weights = {name: 0.9 * x for name, x in model.named_parameters()}
    functional_call(model, weights, (), inputs()).loss.backward()


def saved_elsewhere(model):
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: [x.detach().cpu().clone(), x.device], lambda x: x[0].to(x[1])
    ):
        loss = model(**inputs()).loss
    loss.backward()


def checkpointed_whole(model):
    checkpoint(lambda: model(**inputs()).loss, use_reentrant=False).backward()


def fed_back(model):
    """The model's own output is its next input, as in latent reasoning."""
    hidden = model.get_decoder()(batch()["input_ids"], use_cache=False)[0]
    model(**batch() | {"input_ids": None, "inputs_embeds": hidden}).loss.backward()


def through_a_cache(model):
    tokens = batch()["input_ids"]
    cache = model(tokens[:, :8], use_cache=True).past_key_values
    model(tokens[:, 8:], labels=tokens[:, 8:], past_key_values=cache).loss.backward()


def with_a_copy_as_the_teacher(model):
    teacher = copy.deepcopy(model)
    layer(teacher).mlp.up_proj.weight.data.neg_()
    for _ in range(2):
        (model(**inputs()).loss * teacher(**inputs()).loss).backward()
    return {f"teacher {name}": x for name, x in gradients(teacher).items()}


def from_threads(model):
    def work(lengths):
        return torch.autograd.grad(model(**padded(lengths)).loss, list(trained(model).values()))[1]

    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        return dict(enumerate(pool.map(work, [(12, 5, 9), (14, 3, 9), (5, 7, 14), (9, 9, 9)])))


def a_backward_hook_on_the_model(model):
    model.register_full_backward_pre_hook(lambda _, upstream: tuple(x if x is None else 2 * x for x in upstream))
    loss, logits = embedded(model, return_dict=False)[1]
    (loss + real(logits).square().mean()).backward()


def strided_inputs(model):
    call = {name: x.T.contiguous().T if torch.is_tensor(x) else x for name, x in inputs().items()}
    call["attention_mask"] = call["attention_mask"] * 2  # packers number their documents
    model(**call).loss.backward()


def logits_edited_through_data(model):
    output = model(**inputs())
    halved = output.logits / 2
    output.logits.data[..., 3] = 0
    return {"logits": real(output.logits), "halved": real(halved)}


def logits_given_new_data(model):
    logits = model(**inputs()).logits
    logits.data = logits.data * 2
    return {"logits": real(logits)}


WAYS = [
    *(some_inputs, saliency, a_frozen_model, kept_gradients, kept_outputs, gradients_edited_in_place),
    *(backward_in_another_order, other_passes_before_backward, inference_mode_first, a_refilled_batch),
    *(a_loss_edited_in_place, frozen_before_backward, optimizer_in_backward, functional, functional_with_norms),
    *(saved_elsewhere, checkpointed_whole, fed_back, through_a_cache, from_threads, a_backward_hook_on_the_model),
    *(with_a_copy_as_the_teacher, strided_inputs, logits_edited_through_data),
]
WITH_LORA = [kept_gradients, other_passes_before_backward, optimizer_in_backward, functional]


def outcome(way, model):
    found = (way(model) or {}) | gradients(model)
    assert any(x is not None and x.any() for x in found.values())
    return found


@pytest.mark.parametrize(("way", "kind"), [*((way, "gemma2") for way in WAYS), *((way, "lora") for way in WITH_LORA)])
def test_as_stock(way, kind):
    assert_same(outcome(way, captured(kind)), outcome(way, stock_model(kind)))


def gradient_penalty(model):
    x, output = embedded(model)
    torch.autograd.grad(output.loss, x, create_graph=True)[0].square().sum().backward()


def penalty_without_labels(model):
    x, output = embedded(model, labels=None)
    torch.autograd.grad(real(output.logits).sum(), x, create_graph=True)[0].square().sum().backward()


def forward_mode(model):
    """A directional derivative needs no graph, so it is taken under `no_grad`."""
    with torch.no_grad(), forward_ad.dual_level():
        weights = {name: forward_ad.make_dual(x, x.sin()) for name, x in trained(model).items() if x.dim() == 2}
        logits = functional_call(model, weights, (batch()["input_ids"],)).logits
        return {"tangent": forward_ad.unpack_dual(logits).tangent}


def gradient_of_the_logits(model):
    logits = model(**inputs()).logits
    loss = real(logits / 2).square().mean() + real(logits).logsumexp(1).mean()
    return {"logits": torch.autograd.grad(loss, logits)[0]}


def gradient_of_the_logits_with_the_loss(model):
    output = model(**inputs())
    return {"logits": torch.autograd.grad(output.loss + real(output.logits).square().mean(), output.logits)[0]}


def backward_into_the_logits(model):
    output = model(**inputs())
    (output.loss + real(output.logits).square().mean()).backward(inputs=[output.logits])
    return {"logits": output.logits.grad}


def a_late_hook_on_the_logits(model):
    logits = model(**inputs()).logits
    loss = real(logits / 2).square().mean()
    logits.register_hook(lambda gradient: 3 * gradient)
    loss.backward()


def rows_of_the_head_swapped(model):
    logits = model(**inputs()).logits
    model.lm_head.weight.data[[3, 4]] = model.lm_head.weight.data[[4, 3]]
    return {"logits": real(logits)}


def weights_put_back_before_backward(model):
    """Weight noise, or a straight-through estimator."""
    weight = layer(model.eval()).mlp.down_proj.weight
    clean, weight.data = weight.data, weight.data.sign() * 0.2
    loss = model(**inputs()).loss
    weight.data = clean
    loss.backward()


@pytest.mark.parametrize(
    "way",
    [
        *(gradient_penalty, penalty_without_labels, forward_mode, gradient_of_the_logits),
        *(gradient_of_the_logits_with_the_loss, a_late_hook_on_the_logits, rows_of_the_head_swapped),
        *(weights_put_back_before_backward, logits_given_new_data, backward_into_the_logits),
    ],
)
def test_as_stock_or_refused(way):
    words = "patch with|create_graph|forward.mode|jvp|a parameter moved"
    assert_same_or_refused(lambda: outcome(way, captured()), outcome(way, stock_model()), words)


@pytest.mark.parametrize("training", [True, False], ids=["graphs", "launches"])
@pytest.mark.parametrize("name", ["model.layers.0.mlp.up_proj.weight", "model.layers.1.input_layernorm.weight"])
def test_a_weight_edited_before_backward_raises_as_in_stock(name, training):
    for model in (stock_model(), captured().train(training)):
        loss = model(**inputs()).loss
        model.get_parameter(name).detach().mul_(2)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            loss.backward()


def test_the_callers_tensors_are_left_as_they_were():
    model = captured("gemma2")
    x, upstream = (torch.randn(3, 14, 32, device=DEVICE) for _ in range(2))
    call = inputs(input_ids=None, inputs_embeds=x.requires_grad_())
    given = [x, upstream, call["attention_mask"], call["labels"], *model.parameters()]
    before = [each.detach().clone() for each in given]
    for training in (True, False):
        model.train(training)(**call).loss.backward()
        model.model(inputs_embeds=x, use_cache=False)[0].backward(upstream)
    with torch.no_grad():
        model(**call | {"use_cache": True})
    assert all(map(torch.equal, given, before))


def test_autocast_comes_and_goes_between_replays(replays):
    model, stock = captured("qwen3"), stock_model("qwen3")
    exact = results(copy.deepcopy(stock), inputs())
    for each in (model, stock):
        each.forward = torch.autocast(DEVICE, BF16)(each.forward)
    plain = results(stock, inputs())
    for _ in range(2):
        assert_as_accurate_as_stock(results(model, inputs()), plain, exact)
    del model.forward
    assert_same(results(model, inputs()), exact)
    assert replays.count("backward") == 1


def test_a_gradient_scaler_sees_an_overflow_and_then_steps():
    for model in (stock_model(), captured()):
        optimizer, before = torch.optim.SGD(model.parameters(), 0.1), model.lm_head.weight.detach().clone()
        scaler, stepped = torch.amp.GradScaler(DEVICE, init_scale=2.0**48, backoff_factor=2.0**-20), []
        for _ in range(3):
            optimizer.zero_grad()
            with torch.autocast(DEVICE, FP16):
                loss = model(**inputs()).loss
            scaler.scale(loss).backward()
            scaler.step(optimizer)
            scaler.update()
            stepped.append(not torch.equal(model.lm_head.weight, before))
        assert stepped == [False, False, True]


def test_a_weighted_loss_over_the_logits_of_a_call_with_labels():
    weights = torch.rand(3 * 13, device=DEVICE)

    def loss_of(output):
        logits, targets = output.logits[:, :-1].reshape(-1, VOCABULARY), inputs()["labels"][:, 1:].flatten()
        return F.cross_entropy(logits, targets, reduction="none") @ weights

    assert_same(*(results(model, inputs(), loss_of) for model in (captured("gemma2"), stock_model("gemma2"))))


@pytest.mark.parametrize("shape", [(3, 13), (2, 14)])
def test_labels_of_another_shape_raise_as_in_stock(shape):
    for model in (stock_model(), patched_model()):
        with pytest.raises(ValueError, match=r"batch_size|labels"):
            model(**inputs(labels=torch.full(shape, 5, device=DEVICE)))


def test_parts_of_a_patched_model_serve_in_a_stock_one():
    model, stock = stock_model(), stock_model()
    model.model.layers[0], stock.model.layers[0] = layer(captured(), 1), layer(stock_model(), 1)
    assert_same(results(model, inputs()), expected := results(stock, inputs()))
    assert_same(results(patch(model), inputs()), expected)
