"""The owner's list of the fleet: which devices there should be, and what their labels are."""
