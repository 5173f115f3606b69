"""The implementation of the attention layers. `core.compute_attention` is the entry point."""
