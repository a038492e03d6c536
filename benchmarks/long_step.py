"""One step on very many tokens, with the memory that it takes on the GPU and on the host."""

import resource
from typing import Any

import torch

import liger_patch
from benchmarks import arms, harness, training

WARM_UP_DOCUMENTS = 3
MOST_BYTES = 78 * 2**30  # what torch can have of an 80 GB card, so that a larger one shows the same


def measure(workload: dict[str, Any], arm: str) -> dict[str, Any]:
    """The step is the first of its size, so its time includes pinning the host's memory."""
    torch.cuda.set_per_process_memory_fraction(min(1.0, MOST_BYTES / torch.cuda.mem_get_info()[1]))
    model = arms.build(workload, arm)
    step, vocabulary = training.stepper(model, workload, arm), model.config.vocab_size
    _, first_loss = step(training.batch_for(workload | {"batch": WARM_UP_DOCUMENTS}, vocabulary)[0])
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    batch, tokens = training.batch_for(workload, vocabulary)
    seconds, loss = step(batch)
    norms = torch.stack([each.grad.norm() for each in model.parameters() if each.requires_grad])
    return {
        "tokens": tokens,
        "seconds": round(seconds, 1),
        "peak_gib": harness.peak_gib(),
        "host_gib": round(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20, 1),
        "first_loss": first_loss,
        "last_loss": loss,
        "dead_gradients": int((~(norms > 0)).sum()),
        "held": liger_patch.report(model)["activation_memory"].notes[0],
    }
