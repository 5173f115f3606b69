"""The threshold searches and the closed-form derivatives of sparsemax and entmax."""
