"""What the advice says of `rewrite=`, from a record as the rewrites make it."""

import pytest

from jaxrig.advice import Rewriting
from jaxrig.rewrite import record
from jaxrig.rewrite.record import Entry, Record

STATED = Entry(rewrite="bf16", operation="matmul", source="m.py:3", reason="it states a precision")
HALF = Entry(rewrite="bf16", operation="matmul", reason=record.NOT_FP32)
DROPOUT = Entry(rewrite="flash", operation="attention", reason="dropout")
RAISED = Entry(rewrite="bf16", operation="function", reason="rewriting loss raised TypeError")


@pytest.mark.parametrize(
    ("rewrite", "entries", "words"),
    [
        ("bf16", [STATED, STATED, HALF, DROPOUT], "left 2 (it states a precision at m.py:3)"),
        ("flash", [STATED, DROPOUT], "left 1 (dropout)"),
        ("flash", [RAISED], "left a whole function: rewriting loss raised TypeError"),
        ("flash", [STATED], "found no more in the function that is differentiated"),
    ],
)
def test_a_rewrite_that_is_on_says_what_it_left(rewrite, entries, words):
    made = Record()
    made.add("loss", entries)
    rewriting = Rewriting(bf16=True, flash=True, left=made.to_json()["left"])
    expected = f"rewrite={rewrite} is on, and {words}. For the rest: edit it"
    assert rewriting.remedy(rewrite, "edit it") == expected


def test_the_rewrite_that_is_off_is_offered_beside_one_that_is_on():
    assert Rewriting(bf16=True).remedy("flash", "edit it").startswith("rewrite=fast")
