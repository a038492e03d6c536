"""Warnings that are worth hearing once."""

import logging

import torch

_said: set[str] = set()


def warn_once(message: str) -> None:
    if not torch.compiler.is_compiling() and message not in _said:
        _said.add(message)
        logging.getLogger("liger_patch").warning("liger_patch: %s", message)
