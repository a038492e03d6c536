"""What the stacks' tests share: which of our paths ran, tiny data, and the comparison of two training runs."""

import contextlib
from dataclasses import dataclass, field

import pytest
import torch
from torch.distributed.tensor import DTensor
from transformers import Trainer, TrainingArguments

from liger_patch import log
from liger_patch.engine.call import LayerCall
from liger_patch.hf.modules import lazy_logits
from liger_patch.kernels import launcher
from liger_patch.ops import _linear_cross_entropy
from tests.hf.models import padded, tiny
from tests.support import ON_GPU

SINGLE_OPS = {"rms_norm_forward", "rope_rotate", "attention_forward", "glu_forward"}


@dataclass
class Seen:
    layers: list = field(default_factory=list)  # the tokens of each fused layer; a graph's replays do not show
    losses: int = 0  # fused with the head
    logits: int = 0  # times that lazy logits were formed
    kernels: set = field(default_factory=set)
    warnings: set = field(default_factory=set)

    def assert_fused(self):
        assert self.layers and self.losses and "cross_entropy_forward" in self.kernels, self
        assert not self.logits and not self.warnings, self

    def warned(self, text):
        return any(text in warning for warning in self.warnings)


@contextlib.contextmanager
def watch():
    """Enter it after patching, as the check before that runs a model too."""
    seen = Seen()

    def spy(owner, name, note):
        function = getattr(owner, name)
        patcher.setattr(owner, name, lambda *args, **kwargs: (note(*args), function(*args, **kwargs))[1])

    with pytest.MonkeyPatch.context() as patcher:
        spy(LayerCall, "forward", lambda call, x, *_: seen.layers.append(len(x)))
        spy(_linear_cross_entropy, "sweep", lambda *_: setattr(seen, "losses", seen.losses + 1))
        spy(lazy_logits, "_dense", lambda *_: setattr(seen, "logits", seen.logits + 1))
        spy(launcher, "_run", lambda kernel, *_: seen.kernels.add(kernel.__name__))
        patcher.setattr(log, "_said", seen.warnings)
        yield seen


def small(family="llama", **changes):
    """One layer and two heads, since the interpreter's time goes by the number of programs."""
    sizes = {"num_hidden_layers": 1, "num_attention_heads": 2, "num_key_value_heads": 1}
    return tiny(family, **sizes | ({"layer_types": ["sliding_attention"]} if family == "gemma2" else {}) | changes)


def rows(count=8):
    """Padded rows whose numbers of labels differ, so that a wrong normalisation shows."""
    inputs = padded([(14, 5, 9, 11, 7)[index % 5] for index in range(count)])
    return [{name: inputs[name][i].cpu() for name in ("input_ids", "attention_mask", "labels")} for i in range(count)]


def settings(folder, **changes):
    """Plain SGD, so that a weight's change is its gradients and nothing else."""
    steps = {"max_steps": 2, "per_device_train_batch_size": 2, "optim": "sgd", "learning_rate": 0.5, "max_grad_norm": 0}
    quiet = {"save_strategy": "no", "report_to": "none", "disable_tqdm": True, "dataloader_pin_memory": False}
    return {"output_dir": str(folder), "use_cpu": not ON_GPU, "bf16": False} | steps | quiet | changes


def trainer_for(model, folder, **changes):
    return Trainer(model, TrainingArguments(**settings(folder, **changes)), train_dataset=rows(), eval_dataset=rows(2))


def whole(x):
    return (x.full_tensor() if isinstance(x, DTensor) else x).detach().to("cpu", copy=True)


def weights(model):
    named = model.named_parameters()
    return {name.replace("._checkpoint_wrapped_module", ""): whole(p) for name, p in named if p.requires_grad}


def trained(trainer, **arguments):
    """The mean loss of a run, and how far it moved each weight."""
    before = weights(trainer.model)
    loss = trainer.train(**arguments).training_loss
    return {"loss": torch.tensor(loss)} | {name: after - before[name] for name, after in weights(trainer.model).items()}


def assert_same_run(ours, stock):
    """For fp32. A step adds the weight's own rounding to that of its gradient."""
    assert ours.keys() == stock.keys() and len(stock) > 1
    assert any(change.any() for name, change in stock.items() if name != "loss"), "nothing was trained"
    for name, expected in stock.items():
        error = (ours[name] - expected).norm()
        assert error <= 1e-4 * expected.norm() + 2e-6, f"{name}: off by {error:.2g} in {expected.norm():.2g}"


def assert_as_accurate(ours, stock, exact):
    """For half precision: the accuracy rule over all weights as one vector, with the fp32 run as the oracle."""
    assert ours.keys() == stock.keys()
    names = [name for name in exact if name != "loss"]

    def error(run):
        return torch.stack([(run[name].float() - exact[name]).norm() / exact[name].norm() for name in names]).norm()

    assert 0 < error(stock) < 0.5 and error(ours) <= 2 * error(stock), (error(ours), error(stock))
    assert ours["loss"].tolist() == pytest.approx(exact["loss"].tolist(), rel=0.01)
