"""Makes a target from what most devices of a group have, or had before a deviation spread.

There are three passes over the shards: `groups` finds the groups and their rules, `votes` counts
what each device has, and `targets` compares. Before the last pass, `majority` adds up the votes,
and `memory` decides where the target of the date before is held.
"""
