"""Text, Parquet and Excel files: read into frames, and written back with their gaps filled."""
