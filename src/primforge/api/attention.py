"""Attention, as a function and as a class."""

from __future__ import annotations

from typing import Any, Unpack

from primforge.api.dispatch import call
from primforge.api.operations import OPERATIONS
from primforge.api.primitive import Primitive
from primforge.api.request import OptionsButSave, present


class AttentionOptions(OptionsButSave, total=False):
    query_scale: object
    query_zero_point: object
    key_scale: object
    key_zero_point: object
    value_scale: object
    value_zero_point: object


def attention(
    query: object,
    key: object,
    value: object,
    mask: object = None,
    *,
    causal: bool | str = False,
    scale: float | None = None,
    kv_lengths: object = None,
    save: bool = False,
    **options: Unpack[AttentionOptions],
) -> Any:
    """softmax(scale * query @ key.T + mask) @ value, on tensors that are (B, H, S, D)."""
    tensors = present(
        {"query": query, "key": key, "value": value}, mask=mask, kv_lengths=kv_lengths
    )
    return call(OPERATIONS["attention"], (causal, scale, save), tensors, options)


class Attention(Primitive):
    """`attention` as a primitive."""

    def __init__(
        self,
        query: object,
        key: object,
        value: object,
        mask: object = None,
        *,
        causal: bool | str = False,
        scale: float | None = None,
        kv_lengths: object = None,
        save: bool = False,
        **options: Unpack[AttentionOptions],
    ) -> None:
        tensors = present(
            {"query": query, "key": key, "value": value}, mask=mask, kv_lengths=kv_lengths
        )
        super().__init__(OPERATIONS["attention"], (causal, scale, save), tensors, options)
