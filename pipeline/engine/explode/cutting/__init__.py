"""Cuts documents into shapes and values, and shapes into tokens.

This is the engine's only work on single bytes and bits. The rest needs just the functions here.
"""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from pipeline.base.arrays.codes import encode
from pipeline.engine.explode.cutting.structs import cut_structs
from pipeline.engine.explode.cutting.text import count_leaves, cut_text
from pipeline.engine.explode.cutting.tokens import CLOSING_BRACKET, cut_shapes
from pipeline.engine.explode.documents import Documents

__all__ = ["CLOSING_BRACKET", "count_leaves", "cut_documents", "cut_shapes"]


def cut_documents(target: pa.Array, observed: pa.Array) -> Documents:
    """Both sides are valid JSON text in large binaries, or both are Arrow structs or maps.

    Targets that many pairs share come as a dictionary of text, and each is cut once.
    """
    if not pa.types.is_dictionary(target.type):
        return (cut_text if target.type == pa.large_binary() else cut_structs)(target, observed)
    codes, used = encode(target.indices.to_numpy())
    once = cut_text(target.dictionary.take(used), observed)
    document = np.concatenate([codes, np.arange(len(observed)) + len(used)])
    return replace(once, shape=once.shape[document], first_scalar=once.first_scalar[document])
