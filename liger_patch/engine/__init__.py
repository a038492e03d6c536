"""Runs decoder layers on our kernels, for training and for decoding. It knows nothing of transformers.

A `Layer` is a list of steps, a `Step` has a block, and a block has groups of linears. These descriptions hold no
tensor: they name the tensors that they need, and each call brings those. So they can be compared and kept, and stay
right when FSDP or a checkpoint hands the backward pass other tensors than the forward pass had.
"""
