"""The kinds of condition that `expect` can hold a value to. To add one, list it here."""

from pipeline.rules.conditions.bounds import Bounds
from pipeline.rules.conditions.condition import Condition
from pipeline.rules.conditions.matches import Matches
from pipeline.rules.conditions.one_of import OneOf
from pipeline.rules.conditions.presence import Presence
from pipeline.rules.conditions.times import Times
from pipeline.rules.conditions.versions import Versions

CONDITIONS: tuple[type[Condition], ...] = (Bounds, Versions, OneOf, Matches, Times, Presence)
