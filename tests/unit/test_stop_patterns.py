"""A stop pattern means what it does to Python's `re`, or is refused."""

import re

import pytest

from sglang_ddtree.patches import stop_patterns

_TEXTS = ["", "a", "a\n", "a\nb", "é 中文?", "٣", "</s>", "f() {", "aaab", "[&~]", "a+b", "A\tB-"]
_SPELLINGS = r"""
    a$ a\Z ^b (?m)^b (?m)a$ \w\s\w+\? \d \b中 \<\/s\> \)\s{ ^a{,2}b a{3}b a{2,}?b
    [[] [&&] [~~] []a] [^]a] [$] [\<\>] \u4e2d (?i)b (?s)a.b a.b (?P<x>a)|b a\++b
"""
_PATTERNS = [*_SPELLINGS.split(), *map(re.escape, _TEXTS)]


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("pattern", _PATTERNS)
def test_a_pattern_matches_what_python_matches(pattern):
    for text in _TEXTS:
        assert stop_patterns.search(pattern, text) == (re.search(pattern, text) and True), text


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a(?=b)", "look-around"),
        (r"(a)\1", "backreferences"),
        ("a*+a", "possessive"),
        (r"(\w{1000}){1000}", "size limit"),
        ("(", "missing"),
    ],
)
def test_a_pattern_that_cannot_be_matched_in_linear_time_is_refused(pattern, cause):
    with pytest.raises(re.error, match=cause):
        stop_patterns.compiled(pattern)


def test_nested_repeats_end_on_a_long_text():
    assert stop_patterns.search(r"(\w+\s?)+\?", "word " * 10_000) is None
