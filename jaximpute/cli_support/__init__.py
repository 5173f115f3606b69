"""Option parsing and process set-up that the commands and the studies share."""
