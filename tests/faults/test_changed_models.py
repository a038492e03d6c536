"""The fused path goes around a module, or overrides a choice: each change comes after the graphs were captured."""

import copy

import peft
import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module, remove_hook_from_module
from torch import nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.modules import module as every_module
from torch.nn.utils import parametrizations, parametrize, prune
from transformers import activations
from transformers.integrations.neftune import activate_neftune
from transformers.loss import loss_utils
from transformers.models.llama import modeling_llama as llama

from liger_patch import patch, report
from tests.faults.twins import assert_differ, captured, inputs, layer, patched_model, put, step, stock_model, untouched
from tests.hf.models import assert_same, results
from tests.support import DEVICE


def test_an_unchanged_model_runs_on_graphs(replays):
    assert_same(step(captured()), untouched("llama"))
    assert replays == ["forward", "forward", "backward"]


class Steered(nn.Module):
    """A wrapper that passes for the module within."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def __getattr__(self, name):
        return self._modules["inner"] if name == "inner" else getattr(self.inner, name)

    def forward(self, *args, **kwargs):
        return 1.5 * self.inner(*args, **kwargs)


class TrainedRotary(nn.Module):
    def __init__(self, stock):
        super().__init__()
        self.frequencies = nn.Parameter(2 * stock.inv_freq)

    def forward(self, x, position_ids):
        angles = (position_ids[..., None] * self.frequencies).repeat(1, 1, 2)
        return angles.cos(), angles.sin()


class InterpolatingRotaryEmbedding(llama.LlamaRotaryEmbedding):
    def forward(self, x, position_ids):
        return super().forward(x, position_ids * 8 / x.shape[1])


def rotary_with(old, **rope):
    config = copy.deepcopy(old.config)
    config.max_position_embeddings, config.rope_parameters = 6, {"rope_theta": 100.0} | rope
    return llama.LlamaRotaryEmbedding(config).to(DEVICE)


def subclassed(module):
    class Doubled(type(module)):
        def forward(self, *args, **kwargs):
            out = super().forward(*args, **kwargs)
            return (2 * out[0], out[1]) if isinstance(out, tuple) else 2 * out

    module.__class__ = Doubled
    return module


def layers(*order, duplicate=False):
    def change(model):
        chosen = [copy.deepcopy(layer(model, i)) if duplicate else layer(model, i) for i in order]
        model.model.layers, model.config.num_hidden_layers = nn.ModuleList(chosen), len(order)

    return change


def prune_heads(model):
    attention = layer(model).self_attn
    for linear in (attention.q_proj, attention.k_proj, attention.v_proj):
        linear.weight = nn.Parameter(linear.weight[: len(linear.weight) // 2].clone())
    attention.o_proj.weight = nn.Parameter(attention.o_proj.weight[:, :32])  # a strided view


def plain_weight(linear):
    linear.weight = 2 * linear._parameters.pop("weight").detach()
    return linear


def assign(model):
    model.load_state_dict({name: 0.9 * x for name, x in model.state_dict().items()}, assign=True)


def from_a_vector(model):
    nn.utils.vector_to_parameters(0.9 * nn.utils.parameters_to_vector(model.parameters()), model.parameters())


def tie(model):
    model.lm_head.weight = model.model.embed_tokens.weight


def share_weights(model):
    layer(model).mlp.up_proj.weight = layer(model, 1).mlp.up_proj.weight = layer(model).mlp.gate_proj.weight


def in_place(module, args, output):
    output += 0.5


def knock_out(module, args, kwargs):
    """No later query sees the second key."""
    mask = kwargs["attention_mask"].clone()
    mask[:, :, 2:, 1] = mask.min()
    return args, kwargs | {"attention_mask": mask}


def across_tokens(mlp):
    return nn.Sequential(mlp, nn.TransformerEncoderLayer(32, 2, 8, dropout=0.0, batch_first=True, device=DEVICE))


def trained(value):
    return lambda _: nn.Parameter(torch.tensor(value, device=DEVICE))


def adapter(model):
    return layer(model).self_attn.v_proj


def second_adapter(model):
    model.add_adapter("other", peft.LoraConfig(r=2, target_modules=["v_proj"], init_lora_weights=False))
    model.set_adapter("other")


def mixed_adapters(model):
    second_adapter(model)
    model.add_weighted_adapter(["default", "other"], [0.5, 2.0], "mixed", combination_type="cat")
    model.set_adapter("mixed")


def share_an_adapter(model):
    adapter(model).lora_A["default"] = layer(model, 1).self_attn.q_proj.lora_A["default"]


LLAMA = {
    "pruned linear": lambda m: prune.l1_unstructured(layer(m).mlp.up_proj, "weight", 0.5),
    "pruned norm": lambda m: prune.l1_unstructured(layer(m).input_layernorm, "weight", 0.5),
    "pruned head": lambda m: prune.l1_unstructured(m.lm_head, "weight", 0.5),
    "pruned heads": prune_heads,
    "spectral norm": lambda m: parametrizations.spectral_norm(layer(m).self_attn.o_proj).eval(),
    "parametrized norm": lambda m: parametrize.register_parametrization(layer(m).input_layernorm, "weight", nn.Tanh()),
    "a weight that is no parameter": put("layers.0.mlp.up_proj", plain_weight),
    "a transposed weight": put("layers.0.mlp.up_proj.weight", lambda x: nn.Parameter(x.detach().view(32, 48).T)),
    "one bias": put("layers.0.self_attn.v_proj.bias", lambda _: nn.Parameter(torch.ones(32, device=DEVICE))),
    "assigned weights": assign,
    "weights from a vector": from_a_vector,
    "a round trip through bf16": lambda m: m.bfloat16().float(),
    "shared weights": share_weights,
    "tied embeddings": tie,
    "resized embeddings": lambda m: m.resize_token_embeddings(67, mean_resizing=False),
    "NEFTune": lambda m: activate_neftune(m, 5.0),
    "a deleted layer": lambda m: m.model.layers.pop(0),
    "fewer layers in the config": put("config.num_hidden_layers", 1),
    "reordered layers": layers(1, 0),
    "a repeated layer": layers(0, 1, 0),
    "a copied layer": layers(0, 1, 1, duplicate=True),
    "a wrapped layer": put("layers.0", Steered),
    "a wrapped MLP": put("layers.1.mlp", Steered),
    "no norm": put("layers.1.post_attention_layernorm", lambda _: nn.Identity()),
    "a torch.nn module that looks across tokens": put("layers.0.mlp", across_tokens),
    "a subclass of a layer": put("layers.0", subclassed),
    "a subclass of an MLP": put("layers.0.mlp", subclassed),
    "a subclass of a norm": put("layers.0.input_layernorm", subclassed),
    "a subclass of attention": put("layers.0.self_attn", subclassed),
    "a layer's own forward": put("layers.0.forward", lambda old: lambda *a, **k: 2 * old(*a, **k)),
    "a norm's own forward": put("layers.0.input_layernorm.forward", lambda _: torch.tanh),
    "a hook that edits a layer's output": lambda m: layer(m).register_forward_hook(in_place),
    "a hook that edits the last norm's output": lambda m: m.model.norm.register_forward_hook(in_place),
    "a hook that edits the mask": lambda m: layer(m).self_attn.register_forward_pre_hook(knock_out, with_kwargs=True),
    "a backward hook on a layer": lambda m: layer(m).register_full_backward_pre_hook(lambda _, out: (2 * out[0],)),
    "a hook on a weight": lambda m: layer(m).mlp.up_proj.weight.register_hook(lambda gradient: gradient.mul_(2)),
    "a hook on the head's weight": lambda m: m.lm_head.weight.register_hook(torch.tanh),
    "epsilon": put("layers.1.input_layernorm.variance_epsilon", 0.5),
    "a trained epsilon": put("layers.1.input_layernorm.variance_epsilon", trained(0.5)),
    "a scale of zero": put("layers.0.self_attn.scaling", 0.0),
    "a negative scale": put("layers.0.self_attn.scaling", -0.25),
    "a trained scale": put("layers.0.self_attn.scaling", trained(0.1)),
    "attention dropout": put("layers.1.self_attn.attention_dropout", 0.5),
    "another activation": put("layers.0.mlp.act_fn", lambda _: activations.GELUTanh()),
    "other frequencies": put("rotary_emb.inv_freq", lambda old: old / 4),
    "trained frequencies": put("rotary_emb", TrainedRotary),
    "dynamic frequencies": put("rotary_emb", lambda old: rotary_with(old, rope_type="dynamic", factor=4.0)),
    "frequencies by the length": put("rotary_emb", lambda old: InterpolatingRotaryEmbedding(old.config).to(DEVICE)),
}
GEMMA = {
    "the window": put("config.sliding_window", 2),
    "the layers' types": put("config.layer_types", lambda old: old[::-1]),
    "the final cap": put("config.final_logit_softcapping", 0.5),
    "the epsilon of q's norm": put("layers.0.self_attn.q_norm.eps", 0.5),
    "the epsilon after the MLP": put("layers.0.post_feedforward_layernorm.eps", 0.5),
}
LORA = {
    "a scaled adapter": lambda m: adapter(m).scale_layer(3),
    "an adapter scaled to zero": lambda m: adapter(m).set_scale("default", 0),
    "a switched adapter": second_adapter,
    "mixed adapters": mixed_adapters,
    "a shared adapter": share_an_adapter,
    "one merged adapter": lambda m: (adapter(m).merge(), adapter(m).scale_layer(3)),
    "one disabled adapter": lambda m: adapter(m).enable_adapters(False),
    "a pruned adapter": lambda m: prune.l1_unstructured(adapter(m).lora_B["default"], "weight", 0.5),
    "an unloaded adapter": lambda m: m.unload().requires_grad_(),
}
CHANGES = {
    name: (kind, change)
    for kind, table in (("llama", LLAMA), ("gemma3_text", GEMMA), ("lora", LORA))
    for name, change in table.items()
}


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_counts(name, backend):
    if name == "trained frequencies":
        backend("auto")  # the kernel gives the angles no gradient
    kind, change = CHANGES[name]
    stock, model = stock_model(kind), captured(kind)
    for each in (stock, model):
        torch.manual_seed(2)
        change(each)
    expected = step(stock)
    assert_differ(expected, untouched(kind))
    for _ in range(2):  # the second is on new graphs
        assert_same(step(model), expected)


@pytest.mark.parametrize(
    ("kind", "path", "value"),
    [
        ("gemma3_text", "layers.0.self_attn.attn_logit_softcapping", 0.5),
        ("llama", "layers.0.self_attn.attn_logit_softcapping", 0.5),
        ("llama", "layers.0.self_attn.sliding_window", 2),
        ("llama", "config.hidden_act", "gelu"),
        ("llama", "config.rms_norm_eps", 0.5),
    ],
)
def test_a_setting_that_stock_does_not_read_is_not_read(kind, path, value):
    for model in (stock_model(kind), captured(kind)):
        put(path, value)(model)
        assert_same(step(model), untouched(kind))


def scaling_linears(module, args, output):
    return 1.1 * output if isinstance(module, nn.Linear) else None


def scaling_gradients(module, into, out):
    return (2 * into[0],) if isinstance(module, nn.Linear) else None


@pytest.mark.filterwarnings("ignore:For backward hooks", "ignore:Full backward hook")
@pytest.mark.parametrize(
    ("register", "hook"),
    [
        (every_module.register_module_forward_hook, scaling_linears),
        (every_module.register_module_full_backward_hook, scaling_gradients),
    ],
    ids=["forward", "backward"],
)
def test_a_global_hook(register, hook, monkeypatch):
    monkeypatch.setattr(every_module, "_global_is_full_backward_hook", None)
    stock, model, before = stock_model(), captured(), untouched("llama")
    with register(hook):
        assert_same(step(model), expected := step(stock))
    assert_differ(expected, before)


def test_a_mode_that_changes_every_linear():
    class Scaling(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            out = function(*args, **kwargs or {})
            return 1.1 * out if function is nn.functional.linear else out

    stock, model, before = stock_model(), captured(), untouched("llama")
    with Scaling():
        ours, expected = step(model), step(stock)
    assert_differ(expected, before)
    assert_same(ours, expected)


def times(factor, function):
    return lambda *args, **kwargs: factor * function(*args, **kwargs)


OWNERS = {
    "nn.Linear": lambda model: nn.Linear,
    "the activation's class": lambda model: type(layer(model).mlp.act_fn),
    "type(mlp)": lambda model: type(layer(model).mlp),
    "LlamaMLP": lambda model: llama.LlamaMLP,
    "LlamaRMSNorm": lambda model: llama.LlamaRMSNorm,
    "LlamaDecoderLayer": lambda model: llama.LlamaDecoderLayer,
}


@pytest.mark.parametrize("owner", OWNERS)
def test_a_forward_that_is_replaced_on_its_class(owner):
    found, before = [], untouched("llama")
    for model in (captured(), stock_model()):
        with pytest.MonkeyPatch.context() as patches:
            patches.setattr(OWNERS[owner](model), "forward", times(1.2, OWNERS[owner](model).forward))
            found.append(step(model))
    assert_differ(found[1], before)
    assert_same(*found)


@pytest.mark.parametrize(("owner", "name"), [(llama, "rotate_half"), (loss_utils, "fixed_cross_entropy")])
def test_patching_again_sees_a_replaced_helper(owner, name, monkeypatch):
    stock, model, before = stock_model(), patched_model(), untouched("llama")
    monkeypatch.setattr("liger_patch.hf.install.verification._verdicts", {})
    patch(model)
    monkeypatch.setattr(owner, name, times(0.5, getattr(owner, name)))
    assert_differ(expected := step(stock), before)
    assert_same(step(patch(model)), expected)


def test_a_forward_on_the_class_that_acts_on_marked_modules_alone(monkeypatch):
    stock, model, before, forward = stock_model(), stock_model(), untouched("llama"), llama.LlamaMLP.forward
    monkeypatch.setattr(llama.LlamaMLP, "forward", lambda self, x: forward(self, x) + getattr(self, "steering", 0))
    layer(stock).mlp.steering = layer(model).mlp.steering = 0.5
    assert_differ(expected := step(stock), before)
    assert_same(step(patch(model)), expected)


TARGETS = {"target_modules": ["v_proj", "down_proj"]}
METHODS = {
    "prompt tuning": lambda: peft.PromptTuningConfig(num_virtual_tokens=3),
    "prefix tuning": lambda: peft.PrefixTuningConfig(num_virtual_tokens=3),
    "IA3": lambda: peft.IA3Config(**TARGETS, feedforward_modules=["down_proj"], init_ia3_weights=False),
    "norm tuning": lambda: peft.LNTuningConfig(target_modules=["input_layernorm"]),
    "trainable tokens": lambda: peft.LoraConfig(**TARGETS, trainable_token_indices=list(range(2, 30))),
    "an adapted embedding": lambda: peft.LoraConfig(target_modules=["embed_tokens"], init_lora_weights=False),
    "a saved MLP": lambda: peft.LoraConfig(target_modules=["v_proj"], modules_to_save=["mlp", "embed_tokens"]),
    "replicated layers": lambda: peft.LoraConfig(**TARGETS, layer_replication=[(0, 2), (1, 2)]),
    "adapted parameters": lambda: peft.LoraConfig(target_modules=[], target_parameters=["up_proj.weight"]),
    "activated LoRA": lambda: peft.LoraConfig(
        **TARGETS, init_lora_weights=False, alora_invocation_tokens=[int(inputs()["input_ids"][0, 6])]
    ),
}


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("method", METHODS)
def test_other_methods_of_peft(method):
    found = []
    for model in (captured(), stock_model()):
        torch.manual_seed(2)
        config = METHODS[method]()
        config.task_type = "CAUSAL_LM"
        model, call = peft.get_peft_model(model, config), inputs()
        found.append([results(model, call) for _ in range(2)][1])
        if method == "prompt tuning":
            found[-1]["logits"] = found[-1]["logits"][:, 3:][call["attention_mask"].bool()]
    assert_same(*found)


def compiled(target):
    return torch.compile(target, backend="eager")


HARMLESS = {
    "a compiled layer": put("layers.0", compiled),
    "a compiled forward": put("layers.0.forward", compiled),
    "a composable checkpoint": lambda model: composable_checkpoint(layer(model)),
    "a checkpoint wrapper": put("layers.0", checkpoint_wrapper),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_torchs_own_wrappers_keep_our_attention(name):
    model = patched_model()
    HARMLESS[name](model)
    assert report(model)["attention"].modules == 2


def test_hooks_that_accelerate_removed_cost_nothing(replays):
    model = captured()
    for module in model.modules():
        remove_hook_from_module(add_hook_to_module(module, ModelHook()))
    assert_same(step(model), untouched("llama"))
    assert replays[-1] == "backward" and report(model)["loss"].op == "linear_cross_entropy"
