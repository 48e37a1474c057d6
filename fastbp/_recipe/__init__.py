"""`fit`: training with no settings. `rules` chooses them, and `search` the penalty."""

from fastbp._recipe.run import fit

__all__ = ["fit"]
