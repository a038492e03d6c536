"""All that depends on the internals of torch, transformers and the libraries around them."""
