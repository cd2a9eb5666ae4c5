"""Policy-gradient training of a tiny language model, with trainer and engine actors."""
