"""Which policy of `activation_memory` a call gets, and whether the option would help a model that has it off."""

import math
from typing import Any

import torch
from torch import Tensor

from liger_patch import registry
from liger_patch.engine.memory import keeping
from liger_patch.engine.memory.keeping import Budget, Demand, History
from liger_patch.engine.memory.offloading import Offload
from liger_patch.hf.compat.classes import role_of
from liger_patch.hf.compat.inspection import is_replica
from liger_patch.hf.plan.call import Call
from liger_patch.hf.plan.decisions import Fallback, expected, logged
from liger_patch.hf.plan.layer import checkpoints_itself
from liger_patch.hf.read.inputs import tokens_of

PART = "activation_memory"
GRAPHS = expected("activation_memory='offload' copies to the host")
_NOT_CHECKPOINTED = expected("it takes plain gradient checkpointing, on every layer")
_HOOKS = logged("saved-tensor hooks, such as another checkpoint's or offloader's, have the activations")
LOGIT_BYTES = 16  # of a loss on full logits: they, their copy in fp32, its softmax, and their gradients
HEAD_BYTES = 8  # for each of the head's weights: its gradient, summed in fp32 and then cast
CHUNK_TOKENS = 2048  # whose full logits take more than a chunk of the fused loss does


def of_call(decoder: Any, call: Call, history: History, setting: Any, arguments: dict[str, Any]) -> Any:
    """The `Budget` or the `Offload` for a call, or None."""
    if registry.wants_references() or not isinstance(tokens := tokens_of(arguments), Tensor):
        return None
    if is_replica(decoder):
        call.plan.decide(PART, logged("DataParallel's replicas cannot share it", "use DistributedDataParallel"))
        return None
    if setting == "offload":
        return Offload(len(decoder.layers))
    if not (decoder.training and torch.is_grad_enabled()):
        return None
    if not all(map(_recomputes, decoder.layers)):
        call.plan.decide(PART, _NOT_CHECKPOINTED)
        return None
    parameters = (x for module in call.structure.guard.modules for x in module._parameters.values())
    trained = [x for x in parameters if x is not None and x.requires_grad]
    demand = Demand(len(decoder.layers), trained, _loss_bytes(decoder.config, call, tokens.shape[:2].numel()))
    return Budget(history, math.inf if setting == "auto" else setting * 2**30, demand)


def of_layer() -> Fallback | None:
    """As each layer runs. Another library's checkpoint or offloading may be around one layer alone."""
    return None if torch._C._autograd._top_saved_tensors_default_hooks(False) is None else _HOOKS


def unused_bytes(decoder: Any, device: torch.device) -> float:
    """What a model whose fused layers recompute has left free so far, at its peak. 0 for any other model."""
    if not all(map(_recomputes, decoder.layers)):
        return 0
    above = (
        torch.cuda.max_memory_allocated(device) - torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
    )
    return max(keeping.spare_bytes(device) - above, 0)


def _recomputes(layer: Any) -> bool:
    return role_of(layer) == "layer" and layer.gradient_checkpointing and checkpoints_itself(layer)


def _loss_bytes(config: Any, call: Call, tokens: int) -> int:
    """Unless the call is known to take our loss, TRL's head or a classifier, its caller may form all the logits."""
    is_fused = call.ignores_padding or call.plan.decisions.get("head") == {None: None}
    logits = min(tokens, CHUNK_TOKENS) if is_fused else tokens
    return config.vocab_size * (logits * LOGIT_BYTES + config.hidden_size * HEAD_BYTES)
