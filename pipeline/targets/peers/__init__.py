"""A target as what most devices of a group have, or had before a fault spread.

It takes three passes over the shards: `groups` finds the groups and their rules, `votes` counts
what each device has, and `targets` compares. Before that last one, `majority` adds up the votes,
and `holding` sets them against the `memory` of the date before.
"""
