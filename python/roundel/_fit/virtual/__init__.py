"""`virtual_workers`: every process has the whole state of the fit, and only the work of a step is shared."""
