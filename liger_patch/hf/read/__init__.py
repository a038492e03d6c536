"""Reading modules into the descriptions that the engine runs, and reading the arguments of a call."""
