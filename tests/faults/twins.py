"""A patched model whose graphs are captured, beside its stock twin."""

import functools
import pickle

import pytest
import torch

from liger_patch import patch
from tests.hf import test_families
from tests.hf.models import DENSE, assert_same, padded, results, tiny, with_lora


@functools.cache
def _pickled(kind):
    stock = with_lora(tiny()) if kind == "lora" else tiny(kind) if kind in DENSE else test_families.tiny(kind)
    return pickle.dumps(stock.train()), pickle.dumps(patch(stock))


def stock_model(kind="llama"):
    """`kind` is a family, or "lora"."""
    return pickle.loads(_pickled(kind)[0])


def patched_model(kind="llama"):
    return pickle.loads(_pickled(kind)[1])


def captured(kind="llama"):
    model = patched_model(kind)
    for _ in range(2):
        model(**inputs())
    return model


def inputs(**changes):
    """The longest row is padded too, so that dropping the padding changes the largest position."""
    return padded((12, 5, 9)) | changes


def step(model):
    torch.manual_seed(3)
    return results(model, inputs())


@functools.cache
def untouched(kind):
    return step(stock_model(kind))


def assert_differ(first, second):
    with pytest.raises(AssertionError):
        assert_same(*({name: each[name] for name in first.keys() & second.keys()} for each in (first, second)), 1e-3)


def assert_same_or_refused(ours, expected, words="patch with|call without labels"):
    """`ours` is a function. It may raise in place of giving stock's values, if it names a way out."""
    try:
        found = ours()
    except RuntimeError:
        with pytest.raises(RuntimeError, match=words):
            raise
    else:
        assert_same(found, expected)


def layer(model, index=0):
    return model.get_decoder().layers[index]


def put(path, value):
    """A change that sets the attribute at `path`, below the decoder, to `value` or to `value(what was there)`."""

    def change(model):
        *owners, name = path.split(".")
        owner = functools.reduce(getattr, owners, model.get_decoder())
        setattr(owner, name, value(getattr(owner, name, None)) if callable(value) else value)

    return change
