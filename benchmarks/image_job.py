"""The job with images: LoRA on the language model of a Qwen vision-language model, through transformers' `Trainer`."""

from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForImageTextToText, Trainer, TrainerCallback, TrainingArguments

AUTO_CLASS = AutoModelForImageTextToText


def batch(job: dict[str, Any], config: Any, shorter_by: int, generator: torch.Generator) -> dict[str, Tensor]:
    """Each row is one image and then its text, padded on the right. The image and the prompt have no labels."""
    vision, (down, across) = config.vision_config, job["image_patches"]
    image, texts = down * across // vision.spatial_merge_size**2, torch.tensor(job["lengths"])[:, None] - shorter_by
    place = torch.arange(image + int(texts.max())).expand(len(texts), -1)
    real, is_image = place < image + texts, place < image
    words = torch.randint(10, min(config.image_token_id, config.video_token_id), place.shape, generator=generator)
    tokens = words.masked_fill(is_image, config.image_token_id) * real
    labelled = real & (place >= image + (job["prompt_share"] * texts.double()).long())
    patch = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
    return {
        "input_ids": tokens,
        "attention_mask": real.long(),
        "labels": tokens.masked_fill(~labelled, -100),
        "mm_token_type_ids": is_image.int(),
        "pixel_values": torch.randn(len(texts) * down * across, patch, generator=generator),
        "image_grid_thw": torch.tensor([[1, down, across]] * len(texts)),
    }


def trainer(
    job: dict[str, Any], model: Any, settings: dict[str, Any], shrinking: int, watch: TrainerCallback
) -> Trainer:
    """All batches are collated and pinned beforehand, as a loader's workers would have them ready."""
    generator = torch.Generator().manual_seed(0)
    batches = [batch(job, model.config, shrinking * step, generator) for step in range(settings["max_steps"])]
    if not settings["use_cpu"]:
        batches = [{name: x.pin_memory() for name, x in each.items()} for each in batches]
    own = {"per_device_train_batch_size": 1, "train_sampling_strategy": "sequential", "remove_unused_columns": False}
    arguments = TrainingArguments(**settings | own, gradient_checkpointing=True)
    return Trainer(model, arguments, lambda one: dict(one[0]), batches, callbacks=[watch])
