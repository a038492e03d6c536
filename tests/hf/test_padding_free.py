import copy

import pytest
import torch

from liger_patch import patch, report
from tests.hf.models import assert_as_stock, assert_same, batch, each_family, padded, results, tiny, with_lora


def without(inputs, *names):
    return {name: value for name, value in inputs.items() if name not in names}


@each_family
@pytest.mark.parametrize("side", ["right", "left"])
def test_the_layers_see_real_tokens_alone(family, side, fused):
    assert_as_stock(tiny(family), padded(side=side), strict=True)
    assert fused == [28, 28]


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_holes_and_an_empty_row(family, fused):
    inputs = padded((14, 14, 0))
    inputs["attention_mask"][:2] = batch("holed")["attention_mask"]
    inputs["labels"][:, 1:].masked_fill_(inputs["attention_mask"][:, :-1] == 0, -100)
    assert_as_stock(tiny(family), inputs)
    assert fused == [23, 23]


@pytest.mark.parametrize("side", ["right", "left"])
@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_padding_with_a_label_is_kept_and_no_other(family, side, fused):
    inputs = padded(side=side)
    inputs["labels"][1] = inputs["input_ids"][0]
    assert_as_stock(tiny(family, "sdpa"), inputs)
    assert fused == [28 + (8 if side == "right" else 9)] * 2  # a row's last position predicts nothing


def test_eager_attentions_rule_for_labelled_padding_that_sees_no_key(fused, caplog):
    assert_as_stock(tiny(), batch("left padded"))
    assert not fused and "load with 'sdpa'" in caplog.text


def test_positions_embeddings_and_shifted_labels_of_the_callers_own(fused):
    stock, inputs = tiny("gemma3_text"), padded(side="left")
    inputs["position_ids"] = 3 + (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)
    inputs["shift_labels"] = inputs["labels"].masked_fill(inputs["attention_mask"] == 0, -100)
    embeddings = [stock.model.embed_tokens(inputs["input_ids"]).detach().requires_grad_() for _ in range(2)]
    found = [
        results(model, without(inputs, "input_ids") | {"inputs_embeds": x}) | {"embeddings": x.grad}
        for model, x in zip((patch(copy.deepcopy(stock)), stock), embeddings, strict=True)
    ]
    assert_same(*found)
    assert fused == [28, 28]


def test_dynamic_rotary_still_sees_the_longest_position(fused):
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    assert_as_stock(tiny(rope_parameters=rope, max_position_embeddings=6), padded((9, 5)))
    assert fused == [15, 15]


def test_outputs_come_back_in_the_callers_shape(fused):
    stock, inputs = tiny(), padded() | {"output_hidden_states": True}
    ours = patch(copy.deepcopy(stock), padding_free="always")(**inputs)
    theirs, real = stock(**inputs), inputs["attention_mask"] == 1
    for got, expected in zip((ours.logits, *ours.hidden_states), (theirs.logits, *theirs.hidden_states), strict=True):
        assert got.shape == expected.shape and not got[~real].any()
        assert_same({0: got[real]}, {0: expected[real]})
    loss, logits = patch(stock)(**padded(), return_dict=False)
    assert loss == ours.loss and torch.equal(logits, ours.logits) and fused == [28] * 4


@pytest.mark.parametrize("how", ["no_grad", "frozen"])
def test_a_teacher_keeps_its_outputs_at_padding(how):
    models = (patch(tiny(attention="sdpa")), tiny(attention="sdpa"))
    with torch.set_grad_enabled(how == "frozen"):
        assert_same(*({0: model.requires_grad_(how != "frozen")(**padded()).logits} for model in models))


def test_hidden_states_lie_on_the_way_to_the_loss():
    outputs = [model(**padded(), output_hidden_states=True) for model in (patch(tiny()), tiny())]
    assert_same(*(dict(enumerate(torch.autograd.grad(each.loss, each.hidden_states))) for each in outputs))


def test_a_loss_function_gets_none_of_our_keywords():
    stock = tiny().train()
    stock.loss_function = lambda logits, labels, vocab_size: logits.square().mean()
    assert_as_stock(stock, without(padded(), "use_cache"))


@pytest.mark.parametrize("change", ["checkpointing", "a compiled decoder"])
def test_documents_are_apart_exactly_when_stocks_are(change, backend):
    backend("torch")
    models, inputs = (patch(tiny(attention="sdpa")), tiny(attention="sdpa")), without(batch("packed"), "use_cache")
    for model in models if change == "checkpointing" else ():
        model.gradient_checkpointing_enable()
    if change != "checkpointing":
        models[0].model.compile(backend="eager")
    with torch.no_grad():
        assert_same(*({0: model.train()(**inputs).loss} for model in models))


def test_training_with_labels_builds_a_cache_only_if_asked(fused):
    model, inputs = patch(tiny()).train(), without(padded(), "use_cache")
    assert_as_stock(tiny().train(), inputs, model)
    assert fused == [28, 28] and len(model(**inputs)) == 2
    assert len(model(**inputs, use_cache=True)) == 3
    assert len(model(**without(inputs, "labels"))) == 2  # logits and the cache
    assert len(model.eval()(**inputs)) == 3
    assert len(patch(model, padding_free=False).train()(**inputs)) == 3


def test_sparing_the_cache_does_not_separate_documents_that_stock_joins(fused, caplog):
    assert_as_stock(tiny().train(), without(batch("packed"), "use_cache"))
    assert len(fused) == 2 and "the documents will see each other" in caplog.text


def test_without_labels_every_position_keeps_its_output(fused):
    stock, inputs = tiny(attention="sdpa"), without(padded(), "labels")
    assert_same(*({0: model(**inputs).logits} for model in (patch(copy.deepcopy(stock)), stock)))
    assert fused == [42] * 2


@pytest.mark.parametrize("side", ["right", "left"])
def test_always_serves_a_loss_of_the_callers_own(side, fused):
    inputs = padded(side=side)
    targets = inputs["input_ids"].masked_fill(inputs["attention_mask"] == 0, -100)[:, 1:]

    def loss_of(output):
        return torch.nn.functional.cross_entropy(output.logits[:, :-1].mT, targets)

    assert_as_stock(tiny(attention="sdpa"), without(inputs, "labels"), loss_of=loss_of, padding_free="always")
    assert fused == [28 if side == "right" else 30] * 2


def test_a_loss_on_dropped_positions_is_reported_and_ends_the_dropping(fused, caplog):
    def loss_of(output):
        return output.loss + output.logits.logsumexp(2).mean()

    model = patch(tiny())
    results(model, padded())
    assert not caplog.text
    results(model, padded(), loss_of)
    assert "keeps its padding from now on" in caplog.text and not report(model)["padding_free"].modules
    assert_as_stock(tiny(), padded(), model, loss_of)
    assert fused == [28] * 4 + [42] * 2


@pytest.mark.parametrize("path", ["layers.1", "layers.0.mlp.up_proj", "norm"])
def test_a_hook_sees_the_callers_shape(path, caplog):
    stock, patched = tiny(), patch(tiny())
    for model in (stock, patched):
        model.model.get_submodule(path).register_forward_hook(lambda module, args, output: output + output[:, :1])
    assert_as_stock(stock, padded(), patched)
    assert "padding is kept" in caplog.text and f"{path} is hooked" in report(patched)["padding_free"].notes[0]


def test_a_hooked_adapter_is_named_by_its_path():
    model, path = patch(with_lora(tiny())), "layers.1.mlp.up_proj.lora_A.default"
    model.get_base_model().model.get_submodule(path).register_forward_hook(lambda *_: None)
    results(model, padded())
    assert f"{path} is hooked" in report(model)["padding_free"].notes[0]


def test_a_module_that_looks_across_tokens_sees_the_callers_shape():
    class Running(torch.nn.Module):
        def forward(self, x):
            return x.cumsum(1)

    stock = tiny()
    stock.model.layers[0].mlp.act_fn = Running()
    assert_as_stock(stock, padded())


def test_a_hook_on_the_embedding_costs_nothing(fused):
    stock, patched = tiny(), patch(tiny())
    for model in (stock, patched):
        model.model.embed_tokens.register_forward_hook(lambda module, args, output: output / output.shape[1] ** 0.5)
    assert_as_stock(stock, padded(), patched)
    assert fused == [28, 28]


def test_layers_that_run_op_by_op_lose_their_padding_too(fused, monkeypatch):
    stock, rows, linear = (
        with_lora(tiny(attention_bias=True, mlp_bias=True), lora_bias=True),
        set(),
        torch.nn.functional.linear,
    )
    patched = patch(copy.deepcopy(stock))
    assert_as_stock(stock, padded(), patched)
    monkeypatch.setattr(torch.nn.functional, "linear", lambda x, *rest: (rows.add(x.shape[:-1]), linear(x, *rest))[1])
    patched(**padded())
    assert (1, 28) in rows and (3, 14) not in rows and not fused


def test_switched_off(fused):
    assert_as_stock(tiny(), padded(), padding_free=False)
    assert fused == [42, 42]
    with pytest.raises(ValueError, match="expected True, False or 'always'"):
        patch(tiny(), padding_free="yes")


@pytest.mark.parametrize("label", [64, -1])
def test_a_label_out_of_range_raises(label):
    inputs = padded()
    inputs["labels"][0, 3] = label
    with pytest.raises(IndexError, match=f"labels holds {label}"):
        patch(tiny())(**inputs)


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["llama", "gemma3_text"])
@pytest.mark.parametrize("layout", ["dense", "packed", "padded"])
def test_a_forward_pass_waits_for_the_device_once(family, layout):
    model, inputs = (
        patch(tiny(family, "sdpa"), cuda_graphs=False).train(),
        padded() if layout == "padded" else batch(layout),
    )
    model(**inputs)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        model(**inputs)
    waits = [
        event.name for event in profile.events() if event.name in ("cudaStreamSynchronize", "cudaEventSynchronize")
    ]
    assert waits == ["cudaEventSynchronize"]
