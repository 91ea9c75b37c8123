"""Overall FLOP utilisation: tensor activity x clock / maximum clock, from the GPUs' own counters."""
