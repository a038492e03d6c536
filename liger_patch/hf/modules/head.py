"""The causal language model: its own `forward`, with a lazy head, our loss, and the labels told to its decoder."""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import masking_utils

from liger_patch.hf.compat import checkpointing, sharding
from liger_patch.hf.compat.classes import as_forward_of, shallow_copy
from liger_patch.hf.families import decoder_of, path_to_decoder
from liger_patch.hf.modules import liger_keywords, loss, masks, trl
from liger_patch.hf.modules.lazy_logits import defer
from liger_patch.hf.modules.loss import Request
from liger_patch.hf.plan import attention, padding
from liger_patch.hf.plan import loss as decide
from liger_patch.hf.plan.call import KEYWORD, Call
from liger_patch.hf.plan.decisions import Plan
from liger_patch.hf.plan.state import new_plan, state_of
from liger_patch.hf.read import head as read
from liger_patch.hf.read.inputs import HostInputs, may_wait_for, tokens_of


def members(stock: Any, checked: bool = False) -> dict[str, Any]:
    """`checked` says that `forward` is the family's own, and so hands unknown keywords down."""
    parameters = list(inspect.signature(stock.forward).parameters)[1:]

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if "_liger_patch" not in vars(self):
            return stock.forward(self, *args, **kwargs)
        if (request := liger_keywords.take(self.config, parameters, args, kwargs)) is None:
            return run(self, args, kwargs, None)
        output, arguments = run(self, args, kwargs, request), dict(zip(parameters, args, strict=False)) | kwargs
        labels, ignore_index = arguments.get("labels"), arguments.get("ignore_index", -100)
        return liger_keywords.answer(request, output, labels, arguments.get("shift_labels"), ignore_index)

    def run(self: Any, args: tuple[Any, ...], kwargs: dict[str, Any], request: Request | None) -> Any:
        if self.training:
            checkpointing.avoid_reentry(self, decoder_of(self), kwargs)
        # Under torch.compile the compiler fuses the stock loss itself, and cannot trace lazy logits.
        if torch.compiler.is_compiling() or KEYWORD in kwargs:
            return stock.forward(self, *args, **kwargs)
        arguments, path = dict(zip(parameters, args, strict=False)) | kwargs, path_to_decoder(self)
        model, plan, state = self, new_plan(self), state_of(path[-1])
        if (labels := arguments.get("labels")) is not None:
            model = _with_our_loss(self, plan, request)
            if not decide.is_direct(path):
                state.labels_hidden |= not torch.jit.is_tracing()
            elif isinstance(labels, Tensor) and may_wait_for(labels):
                kwargs[KEYWORD] = _call_with_labels(self, path[-1], plan, arguments)
        state.last = plan
        output = stock.forward(model, *args, **kwargs)
        last = state.last = state.last.with_decisions_of(plan)
        if last.real_tokens is None:  # the decoder is stock's, or was given its masks ready-made
            last.count(tokens_of(arguments), arguments.get("attention_mask"))
        return output

    def create_masks_for_generate(self: Any, **arguments: Any) -> Any:
        builder = getattr(stock, "create_masks_for_generate", masking_utils.create_masks_for_generate)
        decoder = self.base_model
        ready = getattr(decoder, "_liger_any_shape", False) and not (
            attention.of_implementation(decoder.config)
            or attention.of_modules(decoder)
            or attention.of_causality(decoder)
        )
        return masks.build(builder, **arguments) if ready else builder(**arguments)

    def __setattr__(self: Any, name: str, value: Any) -> None:
        stock.__setattr__(self, name, trl.with_labels_told(self, value) if name == "forward" else value)

    return {
        "forward": as_forward_of(stock, forward),
        "create_masks_for_generate": create_masks_for_generate,
        "__setattr__": __setattr__,
        "_liger_checked": checked,
        **checkpointing.MEMBERS,
    }


def _with_our_loss(model: Any, plan: Plan, request: Request | None) -> Any:
    """A shallow copy of `model` with our head and loss, as far as the plan allows them."""
    if "_liger_loss" not in vars(model) or not plan.decide("loss", decide.of_model(model)):
        return model
    changes: dict[str, Any] = {}
    asked = decide.LOGITS_ASKED if request and request.forms_logits else None
    if model._liger_loss == "linear_cross_entropy" and plan.decide("head", asked or decide.of_head(model)):
        owner = decide.owner_of_head(model)
        lazily = functools.partial(_defer_gathered, plan) if sharding.is_managed(owner.lm_head) else _defer
        changes = {"lm_head": functools.partial(lazily, owner.lm_head)}
        changes = changes if owner is model else {"language_model": shallow_copy(owner, **changes)}
    return shallow_copy(model, _loss_function=functools.partial(loss.causal_lm_loss, plan, request), **changes)


def _defer(head: Any, hidden: Tensor) -> Tensor:
    hidden, weight, bias = read.head(head).factors(hidden)
    return defer(SimpleNamespace(weight=weight, bias=bias), hidden)


def _defer_gathered(plan: Plan, head: Any, hidden: Tensor) -> Tensor:
    """`defer`, from a copy of the weights: FSDP may free its own before the loss is taken or the logits are read.

    The head is called, so that FSDP gathers its weights and sees its unit finish. FSDP waits for a gradient on what the
    call returns, and the fused loss gives none to the logits; so the call returns their factors.
    """

    def factors(x: Tensor) -> Any:
        if not plan.decide("head", decide.of_gathered_head(head, x)):
            return nn.Linear.forward(head, x)
        return x.clone(), head.weight.clone(), None if head.bias is None else head.bias.clone()

    found = shallow_copy(head, forward=factors)(hidden)
    return found if isinstance(found, Tensor) else defer(SimpleNamespace(weight=found[1], bias=found[2]), found[0])


def _call_with_labels(model: Any, decoder: Any, plan: Plan, arguments: dict[str, Any]) -> Call:
    call, ignore_index, mask = Call(plan), arguments.get("ignore_index", -100), arguments.get("attention_mask")
    targets = loss.targets_of(arguments["labels"], arguments.get("shift_labels"), ignore_index)
    call.inputs = HostInputs.of(arguments, targets, ignore_index)
    # Only Trainer's own step passes this. In evaluation it reads the loss, and hands on the logits for metrics.
    call.ignores_padding = not model.training and arguments.get("num_items_in_batch") is not None
    call.head_reads_padding = None if mask is None else padding.of_head(model, decoder, arguments)
    return call
