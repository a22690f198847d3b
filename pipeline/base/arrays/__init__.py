"""Small tools for NumPy and Arrow arrays, which the readers and the engine both use."""
