"""A patch, a step or a generation that is cut short, and Liger-Kernel on the same model."""

import contextlib
import copy
import gc
import inspect
import pathlib
import sys
import types

import pytest
import torch
from transformers.models.llama import modeling_llama

import liger_patch
from liger_patch import apply_liger_kernel_to_llama, patch, report, unpatch
from liger_patch.hf.install import swap
from liger_patch.hf.plan.state import state_of
from tests.hf.models import assert_as_stock, assert_same, batch, padded, results, tiny, with_lora
from tests.hf.test_generation import generate, prompts
from tests.support import DEVICE, ON_GPU

FOLDERS = tuple(str(pathlib.Path(liger_patch.__file__).with_name(name)) for name in ("hf", "engine", "ops"))


@contextlib.contextmanager
def calls_into_the_package(failing=None, error=KeyboardInterrupt):
    """Yields each pair of a function of ours and the line that called it. The pair `failing` raises."""
    seen = {}

    def watch(frame, event, _):
        path = frame.f_code.co_filename
        # A generator that is being closed swallows what is raised in it.
        if event == "call" and path.startswith(FOLDERS) and not frame.f_code.co_flags & inspect.CO_GENERATOR:
            place = (frame.f_code, frame.f_back.f_code, frame.f_back.f_lineno)
            seen[place] = None
            if place == failing:
                raise error

    sys.setprofile(watch)
    try:
        yield seen
    finally:
        sys.setprofile(None)


def cut_short(action, model, error=KeyboardInterrupt):
    """Yields copies of `model` on which `action` raised, each at another place. A GPU has time for all of them."""
    for _ in range(2):  # what is done once in a process would not come again
        with calls_into_the_package() as places:
            action(copy.deepcopy(model))
    cuts = 0
    for place in list(places)[:: 1 if ON_GPU else 12]:
        victim = copy.deepcopy(model)
        try:
            with calls_into_the_package(place, error):
                action(victim)
        except error:
            cuts += 1
        yield victim
    assert cuts >= 10


def state(model):
    return [(type(each), sorted(vars(each)), vars(each).get("_liger_patch")) for each in model.modules()]


@pytest.mark.parametrize("start", ["stock", "patched"])
@pytest.mark.parametrize("change", [patch, unpatch])
def test_a_change_that_fails_at_any_module_leaves_the_model_as_it_was(start, change, monkeypatch):
    model = tiny() if (start, change) == ("stock", patch) else patch(tiny(), rope=start == "stock")
    change(copy.deepcopy(model))
    before, set_class, failures = state(model), swap._set_class, 0

    def failing(module, cls):
        if next(countdown, None) is None:
            raise KeyboardInterrupt
        set_class(module, cls)

    monkeypatch.setattr(swap, "_set_class", failing)
    while True:
        countdown = iter(range(failures))
        with contextlib.suppress(KeyboardInterrupt):
            change(model)
            break
        assert state(model) == before
        failures += 1
    assert failures >= 11 and state(model) != before


def test_a_process_wide_patch_that_fails_changes_no_model(process_wide):
    class Stubborn(modeling_llama.LlamaRMSNorm):
        def __init_subclass__(cls):
            raise TypeError("no subclasses")

    models = [tiny() for _ in range(3)]
    models[1].model.norm.__class__ = Stubborn
    before = list(map(state, models))
    try:
        with pytest.raises(TypeError, match="no subclasses"):
            apply_liger_kernel_to_llama()
    finally:
        models[1].model.norm.__class__, after = modeling_llama.LlamaRMSNorm, list(map(state, models))
    assert after[::2] == before[::2] and state(models[1]) == state(tiny()) == before[0]


def test_the_step_after_an_interrupt(replays):
    stock, inputs = with_lora(tiny(num_hidden_layers=1)).train(), padded((5, 2), length=5)
    expected = results(stock, inputs)

    def two_steps(model):  # the second captures the graphs
        for _ in range(2):
            model(**inputs).loss.backward()

    for model in cut_short(two_steps, patch(copy.deepcopy(stock))):
        replays.clear()
        for _ in range(2):
            assert_same(results(model, inputs), expected)
        assert replays[-2:] == ["forward", "backward"] and torch.is_grad_enabled()


def test_the_generation_after_running_out_of_memory(replays):
    stock, inputs = tiny(num_hidden_layers=1), prompts((3, 2), 3)
    expected = generate(stock, inputs, max_new_tokens=3)
    action = lambda model: generate(model, inputs, max_new_tokens=3)  # noqa: E731
    for model in cut_short(action, patch(copy.deepcopy(stock)), error=torch.OutOfMemoryError):
        replays.clear()
        captures = not any(runner.given_up for runner in state_of(model.model).runners)  # unless it fell into one
        assert torch.equal(action(model), expected) and replays == ["step"] * 2 * captures


@pytest.mark.gpu
def test_a_real_lack_of_memory(replays):
    """The limit rises until all fits, so that one allocation after another fails, some of them during a capture."""
    stock = tiny().train()
    large = {name: torch.randint(2, 64, (64, 512), device=DEVICE) for name in ("input_ids", "labels")}
    actions = {
        "train": lambda model: [model(**large).loss.backward() for _ in range(2)],
        "generate": lambda model: model.eval().generate(large["input_ids"], max_new_tokens=3),
    }
    total, expected = torch.cuda.mem_get_info()[1], generate(stock)
    for name, action in actions.items():
        failures = 0
        for spare in range(4 << 20, 1 << 30, 12 << 20):
            model = patch(copy.deepcopy(stock))
            gc.collect()  # or the last model's pools count as reserved, and then make room
            torch.cuda.empty_cache()
            torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + spare) / total)
            try:
                action(model)
                break
            except torch.OutOfMemoryError:
                failures += 1
            finally:
                torch.cuda.set_per_process_memory_fraction(1.0)
            assert torch.equal(generate(model.eval()), expected)
            for _ in range(2):
                assert_as_stock(stock, patched=model.train())
        assert failures >= 2, name


def theirs(function):
    """Liger-Kernel is no dependency of the tests, so a function with its module's name stands in."""

    def stand_in(*args, **kwargs):
        return function(*args, **kwargs)

    stand_in.__module__ = "liger_kernel.transformers.monkey_patch"
    return stand_in


def on_the_instances(model, _):
    norm = model.model.layers[0].input_layernorm
    norm.forward = types.MethodType(theirs(modeling_llama.LlamaRMSNorm.forward), norm)


WAYS_OF_LIGER_KERNEL = {
    "instances": on_the_instances,
    "a function": lambda _, patches: patches.setattr(
        modeling_llama, "apply_rotary_pos_emb", theirs(modeling_llama.apply_rotary_pos_emb)
    ),
    "a class": lambda _, patches: patches.setattr(
        modeling_llama, "LlamaRMSNorm", type("Norm", (modeling_llama.LlamaRMSNorm,), {"__module__": "liger_kernel.x"})
    ),
    "torch": lambda _, patches: patches.setattr(
        torch.nn.functional, "cross_entropy", theirs(torch.nn.functional.cross_entropy)
    ),
}


@pytest.fixture
def imported(monkeypatch):
    monkeypatch.setitem(sys.modules, "liger_kernel", types.ModuleType("liger_kernel"))


@pytest.mark.parametrize("way", WAYS_OF_LIGER_KERNEL)
def test_liger_kernel_came_first(way, imported, monkeypatch, caplog):
    patch(tiny(), strict=True)  # importing it is not applying it
    model = tiny()
    WAYS_OF_LIGER_KERNEL[way](model, monkeypatch)
    with pytest.raises(RuntimeError, match=r"liger_kernel has patched this model too.*start a new process"):
        patch(model, strict=True)
    patch(model)
    assert "the two do not combine" in caplog.text


@pytest.mark.parametrize("way", WAYS_OF_LIGER_KERNEL)
def test_the_report_names_liger_kernel_if_it_came_second(way, imported, monkeypatch):
    model = patch(tiny())
    assert "liger_kernel" not in str(report(model))
    WAYS_OF_LIGER_KERNEL[way](model, monkeypatch)
    assert all("liger_kernel has patched" in report(model)[part].notes[0] for part in ("rope", "rms_norm", "loss"))


def test_a_layer_that_liger_kernel_changes_later_runs_op_by_op(imported, caplog):
    model = patch(tiny())
    on_the_instances(model, None)
    assert_as_stock(tiny(), batch(), model)
    assert "op by op, as liger_kernel has patched" in caplog.text


@pytest.mark.parametrize(
    ("name", "part"),
    [
        ("RMSNorm", "rms_norm"),
        ("MLP", "mlp"),
        ("Attention", "attention"),
        ("DecoderLayer", "layer"),
        ("Model", "padding_free"),
    ],
)
def test_a_class_that_is_replaced_after_the_model_was_built_is_named(name, part, monkeypatch):
    stock, early, late, name = tiny(), patch(tiny()), tiny(), f"Llama{name}"
    monkeypatch.setattr(modeling_llama, name, type("Mine", (getattr(modeling_llama, name),), {}))
    assert report(early)[part].notes == (f"transformers' {name} was replaced after the model was built",)
    with pytest.raises(RuntimeError, match=f"{name} was replaced"):
        patch(late, strict=True)
    for model in (early, patch(late)):
        assert_as_stock(stock, padded(), model)


def test_a_replaced_class_is_not_blamed_for_a_part_that_the_model_lacks(monkeypatch):
    decoder, name = tiny().model, "LlamaRotaryEmbedding"
    monkeypatch.setattr(modeling_llama, name, type(name, (getattr(modeling_llama, name),), {}))
    assert report(patch(decoder, strict=True))["loss"].notes == ("the model has none",)
