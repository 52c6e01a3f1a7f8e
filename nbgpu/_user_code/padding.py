"""Reads from the user's source where it pads, and what its model does with the padding.

Source proves nothing, so all that is read here can only hold a finding or a fix back.
"""

import ast
import re
from dataclasses import dataclass

import torch

from nbgpu._user_code.search import find_line, users_sources
from nbgpu._user_code.source import parse

_PADS = (  # the likeliest first
    r"padding *= *.max_length|pad_to_max_length *= *True",
    r"padding *= *(True|.longest)|DataCollator\w+\(|pad_sequences?\(|\bpad\(",
    r"\[[\w.]+\] *\* *\(\w+ *- *len\(",
)
_SKIPS = r"pack_padded_sequence\(|mask.*\.sum\(.*\.max\(|EmbeddingBag\("
# Whatever the mask says, these read every position, or need a fixed number of them.
_READS_ALL = (
    r"\bmean\((\w+, *)?((dim|axis) *= *)?(1|-2)\b|(hidden|emb|seq)\w*(\.a?max\(|, *(dim *= *)?1\))"
    r"|\[:, *-1\b|[Ff]latten\(|\.(view|reshape)\([^-][^,]*, *-1\)"
    r"|nn\.(LSTM|GRU|RNN|Conv\dd|BatchNorm1d|\w*Pool\dd)\("
)


@dataclass
class PaddingCode:
    """What the user's code says of its padding."""

    file: str | None = None
    line: int | None = None
    source: str | None = None
    skips_it: bool = False  # it trims or packs each batch itself
    masks_it: bool = False  # the model is given the mask, and seems to heed it


def read_padding_code() -> PaddingCode:
    sources = dict(users_sources())
    found = PaddingCode(*find_line(sources, _PADS) or ())
    code = re.sub("#.*", "", "\n".join(sources))
    found.skips_it = bool(re.search(_SKIPS, code))
    nodes = (node for source in sources for node in ast.walk(parse(source)))
    found.masks_it = any(map(_passes_a_mask, nodes)) and not re.search(_READS_ALL, code)
    return found


def _passes_a_mask(node: ast.AST) -> bool:
    """Whether it is a call like `model(**batch)` or `bert(ids, mask)`, or makes a `Trainer`."""
    if not isinstance(node, ast.Call):
        return False
    name = ast.unparse(node.func).rpartition(".")[2]
    if name[:1].isupper() or hasattr(torch, name) or name in ("append", "dict", "len", "print"):
        return name.endswith("Trainer")
    given = [*node.args, *(keyword.value for keyword in node.keywords)]
    is_unpacked = any(keyword.arg is None for keyword in node.keywords)
    return is_unpacked or any("mask" in ast.unparse(each) for each in given)
