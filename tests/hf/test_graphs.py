"""Without a GPU, a replay runs the captured function again. That tests all but the capture itself."""

import copy
import gc
import pickle
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch

from liger_patch import patch, unpatch
from liger_patch.engine import capture, graphs
from liger_patch.hf.plan.state import state_of
from tests.hf import test_hybrids
from tests.hf.models import assert_as_stock, assert_same, batch, each_family, gradients, padded, tiny, with_lora


def warmed(stock, **options):
    model = patch(copy.deepcopy(stock.train()), **options)
    model(**batch())
    return model


def held(model):
    return state_of(model.get_decoder()).graphs.captured


@each_family
def test_lengths_layouts_and_weights_change_between_replays(family, replays):
    stock = tiny(family)
    model = warmed(stock)
    for inputs in (batch("packed"), padded((14, 3, 14, 9)), padded((2, 7), "left")):
        assert_as_stock(stock, inputs, model)
        for each in (stock, model):
            for parameter in each.parameters():
                parameter.data *= 0.9
    assert replays == ["forward", "backward"] * 3


@pytest.mark.parametrize("checkpointing", [False, True])
def test_lora_above_frozen_layers(checkpointing, replays):
    stock = with_lora(tiny("qwen3"), layers_to_transform=[1], target_modules=["v_proj", "up_proj"])
    if checkpointing:
        stock.gradient_checkpointing_enable({"use_reentrant": True})
    assert_as_stock(stock, batch(), warmed(stock))
    assert replays == ["forward", "backward"]


def test_each_replay_draws_new_dropout_masks(replays):
    model = warmed(with_lora(tiny(), lora_dropout=0.25))
    losses = [model(**batch()).loss.item() for _ in range(2)]
    again = [(torch.manual_seed(3), model(**batch()).loss.item())[1] for _ in range(2)]
    assert losses[0] != losses[1] and again[0] == again[1] and len(replays) == 4


@pytest.mark.parametrize("passes", [2, pytest.param(4, marks=pytest.mark.exhaustive)])
def test_several_passes_before_one_backward_and_accumulation(passes, replays):
    stock, on_graphs = tiny(), min(passes, graphs.MOST_POOLS)
    model, batches = warmed(stock), [padded((14, 3)), batch(), batch("packed"), padded()][:passes]
    for each in (stock, model):
        for order in (batches, batches[::-1]):  # so that one pool has to grow while another is held
            sum((index - 0.3) * each(**inputs).loss for index, inputs in enumerate(order)).backward()
    assert_same(gradients(model), gradients(stock))
    assert replays == (["forward"] * on_graphs + ["backward"] * on_graphs) * 2


@pytest.mark.parametrize("checkpointing", [False, True])
def test_checkpointed_adapters_get_graphs_for_larger_batches(checkpointing, replays, monkeypatch):
    stock = with_lora(tiny())
    weights = sum(each.numel() for each in stock.get_decoder().layers[0].parameters())
    monkeypatch.setattr(graphs, "MOST_WORK", batch()["input_ids"].numel() * weights / 2)
    if checkpointing:
        stock.gradient_checkpointing_enable()
    assert_as_stock(stock, batch(), warmed(stock))
    assert replays == ["forward", "backward"] * checkpointing


@pytest.mark.parametrize(("model", "replayed"), [(tiny, False), (test_hybrids.tiny, True)], ids=["dense", "hybrid"])
def test_a_hybrid_gets_them_for_larger_ones_still(model, replayed, replays, monkeypatch):
    stock = with_lora(model())
    weights = sum(each.numel() for each in stock.get_decoder().layers[0].parameters())
    monkeypatch.setattr(graphs, "MOST_WORK", batch()["input_ids"].numel() * weights / 4)
    stock.gradient_checkpointing_enable()
    warmed(stock)(**batch()).loss.backward()
    assert bool(replays) == replayed


def test_a_retained_graph_keeps_its_activations(replays):
    model = warmed(tiny())
    loss, parameters = model(**batch()).loss, list(model.parameters())
    first = torch.autograd.grad(loss, parameters, retain_graph=True)
    model(**padded()).loss.backward()
    model.eval()
    assert all(map(torch.equal, first, torch.autograd.grad(loss, parameters)))
    assert replays == ["forward", "backward"] * 2 + ["backward"]


def test_a_step_that_overflowed_leaves_nothing_behind(replays):
    stock = tiny()
    model = warmed(stock)
    nans = torch.full((2, 14, 32), torch.nan, device=model.device, requires_grad=True)
    model(inputs_embeds=nans, labels=batch()["labels"]).loss.backward()
    assert_as_stock(stock, padded((14, 5)), model)
    assert len(replays) == 4


CHANGES = {
    "a new weight": lambda model: setattr(
        model.model.layers[0].mlp.up_proj.weight, "data", tiny().model.layers[1].mlp.up_proj.weight.data
    ),
    "a frozen weight": lambda model: model.model.layers[1].self_attn.q_proj.requires_grad_(False),
    "another scale": lambda model: setattr(model.model.layers[1].self_attn, "scaling", 0.1),
    "a hook in a layer": lambda model: model.model.layers[1].mlp.register_forward_hook(lambda *args: args[2] * 2),
    "a hook on a layer": lambda model: model.model.layers[0].register_forward_hook(lambda *args: args[2] * 2),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_capture_counts(change, replays):
    stock = tiny()
    model = warmed(stock)
    model(**batch())
    for each in (stock, model):
        CHANGES[change](each)
    for _ in range(2):
        assert_as_stock(stock, patched=model)
    assert replays[-2:] == ["forward", "backward"]


def test_a_weight_that_changes_before_the_backward_pass_raises(replays):
    model = warmed(tiny())
    loss = model(**batch()).loss
    CHANGES["a new weight"](model)
    with pytest.raises(RuntimeError, match="a parameter moved"):
        loss.backward()


def nodes_of(tensor):
    found, pending = set(), [tensor.grad_fn]
    for node in pending:
        if node is not None and node not in found:
            found.add(node)
            pending += [each for each, _ in node.next_functions]
    return sum("Replayed" in node.name() for node in found)


@pytest.mark.parametrize(("extras", "nodes"), [({}, 1), ({"output_hidden_states": True}, 3), ({"use_cache": True}, 3)])
def test_layers_that_nothing_watches_share_a_node(extras, nodes, replays):
    stock = tiny(num_hidden_layers=3, attention_bias=True).train()
    model, inputs = patch(copy.deepcopy(stock)), batch() | extras
    model(**inputs)
    assert nodes_of(model(**inputs).loss) == nodes
    assert_as_stock(stock, inputs, model)


def test_large_gradients_leave_before_the_earlier_layers_run(replays, monkeypatch):
    stock = tiny(num_hidden_layers=3)
    layer_bytes = sum(each.nbytes for each in stock.model.layers[0].parameters())
    monkeypatch.setattr(graphs, "MOST_GRADIENT_BYTES", layer_bytes + 1)
    model = warmed(stock)
    assert nodes_of(model(**batch()).loss) == 2
    replays.clear()
    ((first, *_),) = held(model)[0].sizes.values()
    first.replay_backward = mock.Mock(wraps=first.replay_backward)
    last = model.model.layers[2].mlp.up_proj.weight
    last.register_post_accumulate_grad_hook(lambda _: replays.append(first.replay_backward.call_count))
    assert_as_stock(stock, patched=model)
    assert replays == ["forward", "backward", 0] and first.replay_backward.call_count == 1


@pytest.mark.parametrize("change", ["scaling", "attention_dropout"])
def test_a_span_ends_at_a_layer_that_differs(change, replays):
    stock = tiny(num_hidden_layers=3)
    model = warmed(stock)
    model(**batch())
    for each in (stock, model):
        setattr(each.model.layers[2].self_attn, change, 1.0)
    assert_as_stock(stock, patched=model)
    assert replays == ["forward"] * 2  # the backward pass is counted at the last layer, which was not replayed


def test_hidden_states_are_the_layers_own(replays):
    stock = tiny()
    outputs = [model(**batch(), output_hidden_states=True) for model in (warmed(stock), stock)]
    assert_same(*(dict(enumerate(output.hidden_states)) for output in outputs))
    assert replays == ["forward"]


@pytest.mark.parametrize("end", ["eval", "unpatch", "del", "a large batch"])
def test_the_memory_is_given_back(end, replays, monkeypatch):
    model = warmed(tiny())
    loss = model(**batch()).loss
    loss.backward()
    alive = weakref.ref(*held(model))
    assert_as_stock(tiny(), patched=pickle.loads(pickle.dumps(model)))
    if end == "a large batch":
        monkeypatch.setattr(graphs, "MOST_WORK", 1)
    {"eval": model.eval, "unpatch": lambda: unpatch(model), "del": list, "a large batch": lambda: model(**batch())}[
        end
    ]()
    if end == "del":
        del model
        gc.collect()
    assert alive() is None


def test_no_memory_for_a_capture_costs_only_speed(replays, monkeypatch, caplog):
    stock = tiny()
    model = warmed(stock)
    monkeypatch.setattr(capture, "capture", mock.Mock(side_effect=torch.OutOfMemoryError))
    assert_as_stock(stock, patched=model)
    assert "capture raised OutOfMemoryError" in caplog.text and not held(model)


@pytest.mark.gpu
@pytest.mark.parametrize("where", ["this thread", "another thread"])
def test_cublas_takes_no_workspace_from_a_pool_that_may_be_freed(where):
    """Later graphs, in other pools, would go on using it."""
    x, out = (torch.randn(64, 64, device="cuda") for _ in range(2))

    def bytes_held():
        pool = capture.new_pool()
        replay = capture.capture(lambda: (torch.mm(x, x, out=out), torch.addmm(x[0], x, x, out=out)), pool)
        replay()
        torch.testing.assert_close(out, x[0] + x @ x)
        return sum(each["allocated_size"] for each in torch.cuda.memory_snapshot() if each["segment_pool_id"] == pool)

    assert not bytes_held()
    torch._C._cuda_clearCublasWorkspaces()  # as torch.compile does
    with ThreadPoolExecutor(1) as thread:
        assert not (bytes_held() if where == "this thread" else thread.submit(bytes_held).result())


def test_batches_on_both_sides_of_a_window_share_their_graphs(replays):
    model = warmed(tiny("gemma2"))
    for inputs in (padded((4, 4), length=4), padded((4, 2), length=4), padded((4, 4), length=4)):
        model(**inputs)
    assert replays == ["forward"] * 3


def test_a_pass_that_raised_costs_no_capture(replays, monkeypatch):
    model = warmed(tiny())
    model(**batch())
    captured, run_layer = [*held(model)], graphs.ForwardPass.run_layer
    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):
        patches.setattr(graphs.ForwardPass, "run_layer", lambda self, *a: 1 / 0 if self.seen else run_layer(self, *a))
        model(**batch())
    gc.collect()
    assert_as_stock(tiny(), patched=model)
    assert held(model) == captured and replays[-1] == "backward"


def test_switched_off(replays):
    warmed(tiny(), cuda_graphs=False)(**batch())
    assert not replays


def test_few_sizes_serve_all_lengths():
    sizes = {tokens: capture.bucket(tokens) for tokens in range(1, 8193)}
    assert len(set(sizes.values())) == 32
    assert all(tokens <= size < max(tokens + 128, 1.125 * tokens) for tokens, size in sizes.items())
