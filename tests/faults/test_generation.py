"""`generate()` on a model that changes between its calls, or during one."""

import copy

import pytest
import torch
import transformers
from torch import nn

from tests.faults.test_changed_models import CHANGES, second_adapter
from tests.faults.twins import assert_differ, assert_same_or_refused, layer, patched_model, put, stock_model
from tests.hf.models import assert_same
from tests.hf.test_generation import DETAILED, generate, prompts
from tests.support import DEVICE


def generated(model, **options):
    output = generate(model, **DETAILED | {"max_new_tokens": 3} | options)
    return {"tokens": output.sequences.float(), "logits": torch.stack(output.logits)}


def after_a_call(kind):
    model = patched_model(kind).eval()
    return model, generated(model, max_new_tokens=3)


def test_an_unchanged_model_runs_on_a_graph(replays):
    model, first = after_a_call("gemma3_text")
    for each in (first, generated(model)):
        assert_same(each, generated(stock_model("gemma3_text").eval()))
    assert replays == ["step"] * 4


class Counting(nn.Module):
    """Adds more at each call."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        return x + 0.1 * self.calls


def hooked_within(norm):
    norm.register_forward_hook(lambda module, args, output, counting=Counting(): counting(output))  # noqa: B008
    return nn.Sequential(norm)


def subclass_that_counts(norm):
    class Shifted(type(norm)):
        def forward(self, x, counting=Counting()):  # noqa: B008
            return counting(super().forward(x))

    norm.__class__ = Shifted
    return norm


SHARED = (
    *("pruned heads", "assigned weights", "tied embeddings", "resized embeddings", "fewer layers in the config"),
    *("reordered layers", "a subclass of an MLP", "epsilon", "other frequencies", "dynamic frequencies"),
    *("the window", "the layers' types", "the final cap", "a scaled adapter", "one disabled adapter"),
)
BETWEEN = {name: CHANGES[name] for name in SHARED} | {
    "the last norm's epsilon": ("llama", put("norm.variance_epsilon", 0.5)),
    "the rotary's scale": ("llama", put("rotary_emb.attention_scaling", 1.5)),
    "the embedding's scale": ("gemma3_text", put("embed_tokens.embed_scale", lambda old: old / 4)),
    "a module after the last norm": ("llama", put("norm", lambda old: nn.Sequential(old, Counting()))),
    "a hook below the last norm": ("llama", put("norm", hooked_within)),
    "a subclass of the last norm": ("llama", put("norm", subclass_that_counts)),
}


@pytest.mark.parametrize("name", BETWEEN)
def test_a_change_between_calls_counts(name):
    kind, change = BETWEEN[name]
    stock, (model, before) = stock_model(kind).eval(), after_a_call(kind)
    for each in (stock, model):
        torch.manual_seed(2)
        change(each)
    expected = generated(stock)
    assert_differ(expected, before)
    assert_same(generated(model), expected)


def test_dropout_after_the_embedding_ends_with_eval():
    model = patched_model()
    model.model.embed_tokens = nn.Sequential(model.model.embed_tokens, nn.Dropout(0.5))
    expected = generated(stock_model().eval())
    assert_differ(generated(model.train()), expected)
    assert_same(generated(model.eval()), expected)


def test_the_cache_of_reordered_layers_serves_the_next_call():
    found = []
    for model in (patched_model().eval(), stock_model().eval()):
        CHANGES["reordered layers"][1](model)
        output = generate(model, prompts((8,)), max_new_tokens=2, **DETAILED)
        found.append({0: model(output.sequences[:, -1:], past_key_values=output.past_key_values).logits})
    assert_same(*found)


def steer(model):
    layer(model).register_forward_hook(lambda module, args, output: output + 0.5)


DURING = {
    "a weight edited in place": ("llama", lambda model: layer(model).mlp.up_proj.weight.mul_(2)),
    "a hook": ("llama", steer),
    "a disabled adapter": ("lora", lambda model: model.base_model.disable_adapter_layers()),
    "another adapter": ("lora", second_adapter),
    "a scaled adapter": CHANGES["a scaled adapter"],
}


@pytest.mark.parametrize("name", DURING)
def test_a_change_by_a_processor_counts_or_is_refused(name):
    kind, change = DURING[name]

    def run(model):
        def processor(sequences, scores):
            if sequences.shape[1] == 10:
                change(model)
            return scores

        return generated(model.eval(), logits_processor=[processor], max_new_tokens=4)

    expected = run(stock_model(kind))
    assert_differ(expected, generated(stock_model(kind).eval(), max_new_tokens=4))
    assert_same_or_refused(lambda: run(patched_model(kind)), expected)


def forcing(sequences, scores, **_):
    sequences[:, -1] = 7
    return torch.zeros(len(sequences), dtype=torch.bool, device=DEVICE)


def looking_ahead(model):
    def processor(sequences, scores):
        ahead = model.generate(sequences[:, -3:], max_new_tokens=2, **DETAILED)
        return scores - ahead.logits[1]

    return {"logits_processor": [processor]}


def with_gradients(model):
    def processor(sequences, scores):
        with torch.enable_grad():
            logits = model(sequences[:, -3:], use_cache=False).logits[:, -1]
            return scores - 9 * torch.autograd.grad(logits.logsumexp(1).sum(), model.lm_head.weight)[0].norm(dim=1)

    return {"logits_processor": [processor]}


CALLS = {
    "guidance": lambda _: {"guidance_scale": 3.0, "inputs": prompts((8,))},
    "a processor that generates": looking_ahead,
    "a processor that takes gradients": with_gradients,
    "a processor that edits the scores": lambda _: {"logits_processor": [lambda _, scores: scores.neg_()]},
    "a criterion that edits the last token": lambda _: {"stopping_criteria": [forcing]},
    "allowed tokens": lambda _: {"prefix_allowed_tokens_fn": lambda row, tokens: [row + len(tokens)]},
    "forced and suppressed tokens": lambda _: {"forced_eos_token_id": 5, "suppress_tokens": list(range(20, 64))},
    "a watermark": lambda _: {"watermarking_config": transformers.WatermarkingConfig(bias=9.0)},
    "a row of one token": lambda _: {"inputs": prompts((8, 1))},
}


@pytest.mark.parametrize("name", CALLS)
def test_other_calls(name, replays):
    stock, (model, before) = stock_model().eval(), after_a_call("llama")
    ours, expected = (generated(each, **CALLS[name](each)) for each in (model, stock))
    assert_differ(expected, before)
    assert_same(ours, expected)
    assert replays.count("step") >= 4


def test_what_a_call_returned_outlasts_the_next():
    model = patched_model("gemma2").eval()
    output = generate(model, max_new_tokens=3, **DETAILED)
    tensors = [output.sequences, *output.logits, *output.scores, *(each.keys for each in output[-1].layers)]
    before = copy.deepcopy(tensors)
    generate(model, prompts((4, 6)), max_new_tokens=3)
    assert all(map(torch.equal, tensors, before))


def test_training_and_generation_take_turns(replays):
    found = []
    for model in (patched_model("lora"), stock_model("lora")):
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(3):
            tokens = generate(model, max_new_tokens=2)
            model(input_ids=tokens, labels=tokens).loss.backward()
            optimizer.step()
        found.append(generated(model) | dict(model.named_parameters()))
    assert_same(*found)
    assert {"step", "backward"} <= set(replays)
