"""Format tags."""

import pytest

from primforge.core.errors import InvalidArgument
from primforge.core.layout import MAX_RANK, Arrangement
from primforge.core.tags import format_tag, nearest_arrangement, parse_tag

MEANINGS = """
    x=a nc=ab cn=ba tn=ab nt=ba nwc=acb nchw=abcd nhwc=acdb chwn=bcda ndhwc=acdeb
    nCdhw16c=aBcde16b NChw2c32n8c=ABcd2b32a8b io=ba hwio=cdba ohwi=acdb iohw=bacd
    OIhw4i16o4i=ABcd4b16a4b goihw=abcde hwigo=decab gOIhw16i16o=aBCde16c16b Goiw8g=Abcd8a
    dhwioG4g=defcbA4a tnc=abc ntc=bac ldnc=abcd ldigo=abcde ldgoi=abdec ldio=abcd ldoi=abdc
    ldgo=abcd ldgOI32o2i=abdEC32e2c ldOi16o=abDc16d dcba=dcba BA16a64b4a=BA16a64b4a
    OhwI24o=Acdb24a
"""


@pytest.mark.parametrize("pair", MEANINGS.split())
def test_aliases(pair):
    alias, meaning = pair.split("=")
    rank = len({letter for letter in meaning.lower() if letter.isalpha()})
    arrangement = parse_tag(alias, rank)
    assert format_tag(arrangement) == meaning
    assert nearest_arrangement(arrangement.layout([256] * rank)) == arrangement


def test_order_and_blocks_are_outermost_first():
    assert parse_tag("bCa4c2c", 3) == Arrangement((1, 2, 0), ((2, 4), (2, 2)))


@pytest.mark.parametrize(
    ("tag", "by_rank"),
    [
        ("abx", ["", "a", "ab", "abc", "abcd"]),
        ("axb", ["", "a", "ab", "acb", "acdb"]),
        ("xba", ["", "a", "ba", "cba", "cdba"]),
        ("xcab", ["", "a", "ab", "cab", "dcab"]),
        ("aBx16b", ["", "a", "aB16b", "aBc16b", "aBcd16b"]),
    ],
)
def test_x_stands_for_the_remaining_axes(tag, by_rank):
    assert [format_tag(parse_tag(tag, rank)) for rank in range(5)] == by_rank


@pytest.mark.parametrize("rank", range(MAX_RANK + 1))
def test_every_rank_has_a_tag(rank):
    blocks = ((rank - 1, 4),) if rank else ()
    arrangement = Arrangement(tuple(reversed(range(rank))), blocks)
    assert parse_tag(format_tag(arrangement), rank) == arrangement
    assert parse_tag("abx", rank).order == tuple(range(rank))


@pytest.mark.parametrize(
    ("tag", "lesson"),
    [
        ("abc", "names 3 axes and the tensor has 4"),
        ("", "names 0 axes"),
        ("abce", "skipped or repeated"),
        ("nchh", "skipped or repeated"),
        ("axxb", "skipped or repeated"),
        ("nchw16c", "Did you mean 'nChw16c'"),
        ("NHWC", "Did you mean 'nhwc'"),
        ("aBcd16e", "block of 'e'"),
        ("abX4x", "block of 'x'"),
        ("aBcd0b", "at least 1"),
        ("aBcd99999999999b", "at most"),
        ("aBcd16", "a number and a small letter"),
        ("aB16bcd", "a number and a small letter"),
        ("abcd\n", "one letter an axis"),
        pytest.param("aBcd" + "9" * 9000 + "b", "one letter an axis", id="endless"),
        (["a"], "must be a tag"),
    ],
)
def test_a_malformed_tag_is_explained(tag, lesson):
    with pytest.raises(InvalidArgument, match=f"^order is .*{lesson}"):
        parse_tag(tag, 4, "order")
