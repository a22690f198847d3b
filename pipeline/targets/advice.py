"""Names the devices that layers or peers gave too little, and the files that did nothing."""

from collections.abc import Iterator, Sequence

from pipeline.base.figures import counted, some_of
from pipeline.targets.layers.templates import Listing
from pipeline.targets.settings import FEWEST_PEERS, Peers
from pipeline.targets.source import TargetTally


def about_layers(layers: Sequence[Listing], tally: TargetTally) -> Iterator[str]:
    for template, files, _ in layers:
        skipped = f"the layer {template.shown} was skipped for"
        for label in template.labels:
            if count := tally.lacking[label]:
                yield f"{skipped} {counted(count, 'device')} with no label {label}"
            if count := tally.unfit[label]:
                yield f"{skipped} {counted(count, 'device')} with a slash in the label {label}"
        if not files:
            yield f"no file fits the layer {template.shown}"
    shown = [file.shown for layer in layers for file in layer.files]
    used = {shown[row] for row in tally.files_used}
    near_misses = (name for layer in layers for name in layer.near_misses)
    if unused := [name for name in dict.fromkeys([*near_misses, *shown]) if name not in used]:
        yield f"files of the layers that no device used ({len(unused):,}): {some_of(unused)}"


def about_peers(peers: Peers, tally: TargetTally) -> Iterator[str]:
    for label in peers.by:
        if count := tally.lacking[label]:
            yield f"there are no peers for {counted(count, 'device')} with no label {label}"
    if count := tally.alone:
        fix = "; a wider label would give larger groups" if peers.by else ""
        yield f"there are no peers for {counted(count, 'device')}, as no other reported{fix}"
    if count := tally.in_new_small_groups:
        yield (
            f"a group of under {FEWEST_PEERS} is judged from its second date on, so this one"
            f" leaves {counted(count, 'device')} untargeted"
        )
    if count := tally.with_no_agreed_value:
        yield f"the peers of {counted(count, 'device')} agree on no value; try a narrower label"
