"""Forecasts of the loss. These modules import NumPy, so they are loaded on first use."""
