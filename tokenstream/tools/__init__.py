"""One entry for each verb of the command line."""
