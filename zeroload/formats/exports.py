"""A folder may hold weights of its own beside the tag that its `latest` names. This says when the two are one save."""

from __future__ import annotations

import functools
from dataclasses import replace

from zeroload.core.catalog import Catalog, StoredTensor
from zeroload.core.runs import Run
from zeroload.formats import rounding
from zeroload.formats.refined import Refined, refined


def fits(export: Catalog, tag: Catalog) -> bool:
    """Whether the tag has every tensor of the export, which may be hollow."""
    return all(name in tag.tensors and t.shape in (tag.tensors[name].shape, (0,)) for name, t in export.tensors.items())


def likeness(export: Catalog, tag: Catalog) -> float:
    """The share of the export's tensors that look like the tag's, rounded. It goes by samples, so it proves nothing."""

    def agrees(copy: StoredTensor, original: StoredTensor) -> bool:
        if not {copy.dtype, original.dtype} <= rounding.DTYPES:
            return not copy.numel or rounding.are_alike(copy, original)
        return rounding.agree(original, copy, Run(0, copy.numel))

    alike = (agrees(copy, tag.tensors[name]) for name, copy in export.tensors.items())
    return sum(alike) / max(1, len(export.tensors)) if fits(export, tag) else 0


def joined(export: Catalog, tag: Catalog, whole: bool, objection: str | None = None) -> Catalog:
    """The export's weights with the tag's masters. If `whole`, also with all else that the tag has.

    The export wins where they differ. With an `objection`, reading such an element raises that instead.
    """

    @functools.cache
    def join(copy: StoredTensor, original: StoredTensor) -> StoredTensor:
        if copy.shape != original.shape:
            return original
        if objection and {copy.dtype, original.dtype} <= rounding.DTYPES:
            return Refined(copy, original, objection)
        return refined(copy, original)

    own = {name: join(copy, tag.tensors[name]) for name, copy in export.tensors.items()}
    notes = [f"Took the masters in {tag.label}, of which {export.label} is a copy."]
    if not whole:
        return replace(export, tensors=own, notes=export.notes + notes, training=tag.training)
    twins = {tag.tensors[name]: tensor for name, tensor in own.items()}
    tensors = {name: own.get(name) or twins.get(tensor, tensor) for name, tensor in tag.tensors.items()}
    return replace(tag, tensors=tensors, notes=tag.notes + notes, checks=tag.checks + export.checks)
