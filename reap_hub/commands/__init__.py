"""One module per command: what surrounds the pass, and what needs none."""
