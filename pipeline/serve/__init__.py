"""The HTTP endpoint, which answers one pair at a time, for free or for a payment."""
