"""The series networks. Each model's file holds its Flax module, its loss and its `design`."""
