"""Excel workbooks, whose XML is patched: a copy differs only in the cells that were filled."""
