"""The mask of attention dropout, alone and applied to probabilities."""
