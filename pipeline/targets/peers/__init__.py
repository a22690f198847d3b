"""A target as what most devices of a group have.

It takes three passes over the shards: `groups` finds the groups and their rules, `votes` counts
what each device has, and once `majority` has added that up, `targets` compares.
"""
