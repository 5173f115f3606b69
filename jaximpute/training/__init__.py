"""The training loop, its data sources, and the tasks that it runs."""
