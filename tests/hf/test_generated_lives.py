"""Generated lives of a model beside a stock twin: whatever has been done to both, they compute the same."""

import copy
import gc
import pathlib
import pickle
import tempfile

import hypothesis
import peft
import pytest
import torch
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from hypothesis.stateful import run_state_machine_as_test as run_lives
from transformers import AutoModelForCausalLM

import liger_patch
from liger_patch import AutoLigerModel, patch, unpatch
from liger_patch.hf.compat.classes import is_attached
from tests.hf import test_generated_models as generated
from tests.hf.models import DENSE, VOCABULARY, padded, with_lora
from tests.hf.test_generated_models import Batch, assert_matches, describe, mostly, outcome
from tests.support import BF16, DEVICE, FP32, ON_GPU

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")  # PEFT's and torch's, as for tied weights

# Few shapes, so that they come again. The last is of a larger size of graph, on a GPU too.
BATCHES = (
    Batch([[1] * 7, [1] * 3 + [0] * 4]),
    Batch([[0] * 6 + [1] * 3, [1] * 9], labels="real tokens", keywords={"use_cache": False}),
    Batch([[1] * 8], None, [[0, 1, 2, 0, 1, 2, 3, 4]], keywords={"use_cache": False}),
    Batch([[1] * 70, [1] * 61 + [0] * 9]),
)
MOST_GENERATIONS = 100 if ON_GPU else 1  # in one life; each takes the interpreter half a second


class Life(RuleBasedStateMachine):
    """The twin steps by the model's gradients, once they are compared, so their weights never drift apart."""

    @initialize(
        family=st.sampled_from(DENSE),
        attention=st.sampled_from(["sdpa", "eager"]),
        habit=st.sampled_from(["train", "generate", "train", None]),
    )
    def build(self, family, attention, habit):
        self.family, self.habit, self.generations = family, habit, 0
        self.stock = generated.build(family, attention).train()
        self.model = patch(copy.deepcopy(self.stock))
        self.patched, self.process_wide = "singly", False

    def teardown(self):
        unpatch()

    @property
    def both(self):
        return self.stock, self.model

    @property
    def adapted(self):
        return isinstance(self.stock, peft.PeftModel)

    def replace(self, function):
        self.stock, self.model = map(function, self.both)

    @invariant()
    def twins_agree(self):
        theirs, ours = (each.state_dict() for each in self.both)
        assert describe(ours) == describe(theirs) and all(map(torch.equal, ours.values(), theirs.values()))
        assert not any(map(is_attached, self.stock.modules()))
        assert any(map(is_attached, self.model.modules())) == bool(self.patched)
        # A habit has graphs in use before and after each change.
        if self.habit == "train":
            self.train(BATCHES[0], 2)
        elif self.habit == "generate" and self.generations < MOST_GENERATIONS:
            self.generate((4,))

    @rule(options=generated.options)
    def patch(self, options):
        assert patch(self.model, **options) is self.model
        self.patched = "singly"

    @precondition(lambda self: self.patched)
    @rule(again=mostly(True, False))
    def unpatch(self, again):
        unpatch(self.model)
        self.patched = None
        torch.testing.assert_close(*(outcome(each, BATCHES[0])["logits"] for each in self.both), rtol=0, atol=0)
        if again:
            self.patch({})

    @rule(options=generated.options, from_stock=st.booleans())
    def one_liner(self, options, from_stock):
        if from_stock:
            self.unpatch(again=False)
        getattr(liger_patch, f"apply_liger_kernel_to_{self.family}")(**options)
        unpatch(self.stock)
        self.patched, self.process_wide = self.patched or "with the process", True

    @precondition(lambda self: self.process_wide)
    @rule()
    def end_one_liner(self):
        unpatch()
        self.patched, self.process_wide = "singly" if self.patched == "singly" else None, False

    @precondition(lambda self: not self.adapted)
    @rule(settings=generated.adapters)
    def wrap(self, settings):
        self.replace(lambda each: with_lora(each, **copy.deepcopy(settings)))

    @precondition(lambda self: self.adapted)
    @rule(how=st.sampled_from(["merge_and_unload", "unload"]))
    def unwrap(self, how):
        self.replace(lambda each: getattr(each, how)().requires_grad_())

    @precondition(lambda self: self.adapted)
    @rule()
    def merge_for_a_while(self):
        for each in self.both:
            each.merge_adapter()
        self.twins_agree()
        self.compare(BATCHES[0])
        for each in self.both:
            each.unmerge_adapter()

    @precondition(lambda self: self.adapted)
    @rule()
    def disable_adapter_for_a_while(self):
        with self.stock.disable_adapter(), self.model.disable_adapter():
            self.twins_agree()
            self.compare(BATCHES[0])

    @rule(batch=st.sampled_from(BATCHES), steps=st.integers(1, 3))
    def train(self, batch, steps):
        for _ in range(steps):
            self.compare(batch)
            for theirs, ours in zip(self.stock.parameters(), self.model.parameters(), strict=True):
                theirs.grad = None if ours.grad is None else ours.grad.clone()
            for each in self.both:
                torch.nn.utils.clip_grad_norm_(each.parameters(), 1.0)
                torch.optim.SGD(each.parameters(), lr=0.1).step()

    @rule(batch=st.sampled_from(BATCHES[:3]), mode=st.sampled_from([torch.no_grad, torch.inference_mode]))
    def evaluate(self, batch, mode):
        with mode():
            self.compare(batch)

    def compare(self, batch):
        self.assert_close(outcome(self.model, batch), lambda twin: outcome(twin, batch))

    def assert_close(self, ours, results_of):
        theirs = results_of(self.stock)
        if self.stock.dtype == FP32:
            return assert_matches(ours, theirs)
        assert describe(ours) == describe(theirs)
        exact = results_of(copy.deepcopy(self.stock).float())
        for kind in ("logits", "gradient"):
            if names := [name for name, x in exact.items() if name.startswith(kind) and x is not None]:
                a, b, c = (torch.cat([each[name].flatten() for name in names]) for each in (ours, theirs, exact))
                assert (a - c).norm() <= 3 * (b - c).norm() + 0.02 * c.norm(), kind

    @precondition(lambda self: self.generations < MOST_GENERATIONS)
    @rule(lengths=st.sampled_from([(4,), (6, 2)]))
    def generate(self, lengths):
        """The twin is made to take the model's tokens, so a near tie cannot part them."""
        if self.stock.is_gradient_checkpointing:
            self.set_mode(False)  # in training, some versions of transformers drop their cache between steps
        self.generations += 1
        call = padded(lengths, "left", lengths[0]) | {"max_new_tokens": 4 if ON_GPU else 2, "use_cache": True}
        call |= {"return_dict_in_generate": True, "output_logits": True}
        del call["labels"]
        ours = self.model.generate(**call)
        logits = torch.stack(ours.logits, 1)
        assert torch.equal(ours.sequences[:, lengths[0] :], logits.argmax(2))

        def follow(twin):
            output = twin.generate(**call, prefix_allowed_tokens_fn=lambda i, seen: [int(ours.sequences[i, len(seen)])])
            return {"logits": torch.stack(output.logits, 1)}

        self.assert_close({"logits": logits}, follow)

    @rule()
    def deepcopy(self):
        self.replace(copy.deepcopy)

    @rule()
    def pickle(self):
        try:
            pickle.dumps(self.stock)
        except (AttributeError, pickle.PicklingError):  # checkpointing hooks a local function to the embedding
            return
        self.replace(lambda each: pickle.loads(pickle.dumps(each)))

    @rule(loader=st.sampled_from([AutoLigerModel, AutoModelForCausalLM]))
    def save_and_reload(self, loader):
        with tempfile.TemporaryDirectory() as root:
            folders = [pathlib.Path(root, name) for name in ("stock", "model")]
            for each, folder in zip(self.both, folders, strict=True):
                each.save_pretrained(folder, **{"save_embedding_layers": False} if self.adapted else {})
            # An adapter's config lists a set, in any order.
            theirs, ours = (
                {file.name: file.read_bytes() for file in folder.iterdir() if file.name != "adapter_config.json"}
                for folder in folders
            )
            assert ours == theirs
            if self.adapted:
                self.replace(lambda each: peft.PeftModel.from_pretrained(each.unload(), folders[1], is_trainable=True))
                return
            training, attention = self.stock.training, self.stock.config._attn_implementation
            self.stock, self.model = (
                auto.from_pretrained(folder, attn_implementation=attention).to(DEVICE).train(training)
                for auto, folder in zip((AutoModelForCausalLM, loader), folders, strict=True)
            )
        unpatch(self.stock)
        self.patched = "singly" if loader is AutoLigerModel else "with the process" if self.process_wide else None

    @rule(dtypes=st.sampled_from([(BF16, FP32), (FP32,), (BF16,)]))
    def cast(self, dtypes):
        for dtype in dtypes:
            self.replace(lambda each, dtype=dtype: each.to(dtype))

    @rule(training=mostly(True, False))
    def set_mode(self, training):
        self.replace(lambda each: each.train(training))

    @rule(reentrant=st.booleans())
    def toggle_checkpointing(self, reentrant):
        for each in self.both:
            if each.is_gradient_checkpointing:
                each.gradient_checkpointing_disable()
            else:
                each.gradient_checkpointing_enable({"use_reentrant": reentrant})

    @rule(part=st.sampled_from([*generated.PARTS, None]))
    def freeze_or_thaw(self, part):
        for each in self.both:
            generated.freeze(each, part) if part else each.requires_grad_()

    @precondition(lambda self: not self.adapted)
    @rule(size=st.sampled_from([VOCABULARY + 16, VOCABULARY]))
    def resize_embeddings(self, size):
        for each in self.both:
            torch.manual_seed(4)
            each.resize_token_embeddings(size, mean_resizing=False)


@pytest.fixture
def few_objects():
    """A one-liner and its end look through every object that the collector tracks."""
    gc.freeze()
    yield
    gc.unfreeze()


def test_generated_lives(replays, few_objects, process_wide, monkeypatch):
    generated.spare_the_interpreter(monkeypatch)
    paths = generated.count_paths(monkeypatch)
    life = Life()  # one life that is sure to take every fast path
    life.build("qwen3", "sdpa", None)
    life.train(BATCHES[0], 2)
    life.generate((4,))
    assert paths["fused"] and paths["padding-free"] and {"forward", "backward", "step"} <= set(replays)
    count = hypothesis.settings().max_examples // 2
    run_lives(Life, settings=hypothesis.settings(max_examples=count, stateful_step_count=10))
