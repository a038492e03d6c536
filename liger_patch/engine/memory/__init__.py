"""What a checkpointed layer holds between its two passes, and where: the policies of `activation_memory`."""
