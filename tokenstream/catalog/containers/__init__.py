"""How each kind of file gives its runs."""
