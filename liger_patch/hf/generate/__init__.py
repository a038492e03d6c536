"""Our loop inside `generate()`, and the graph that runs each of its steps."""
