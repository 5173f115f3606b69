"""Converts tables to panels and back: reshape, infer_schema, to_panel and from_panel."""
