import contextlib

import pytest
from hypothesis import given, strategies as st

import paceline as pace
from paceline import step
from paceline._parser.reader import PLAN_NAMES


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3e-4", pace.constant(3e-4)),
        ("\ufeff  cosine(1, 0, 10_000, warmup=2 * 50)\r\n", pace.cosine(1, 0, 1e4, warmup=100)),
        ("chain([\n  (0, 1),  # flat\n  [5, -step],\n])", pace.chain([(0, 1), (5, -step)])),
        (
            "sgdr(1, 0, 5, inclusive=True)(step // 391)",
            pace.sgdr(1, 0, 5, inclusive=True)(step // 391),
        ),
        ("cyclic(0, 1, 5, None)", pace.cyclic(0, 1, 5)),
        (
            'wsd(1, 9, warmup=1, decay=2, shape="sqrt")',
            pace.wsd(1, 9, warmup=1, decay=2, shape="sqrt"),
        ),
        ("scale_for_batch(0.1, 512) * .5 ** step", 0.2 * 0.5**step),
        ("-2 ** 2 + 7 // 2 + linear(0, 1, 10)(5)", pace.constant(-0.5)),
    ],
)
def test_text_reads_as_python_would(text, expected):
    assert pace.parse(text) == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "empty"),
        ("cosine(1, 0, 10", "never closed"),
        ("cosin(1, 0, 10)", "unknown name 'cosin'; known: .*cosine"),
        ("pace.cosine(1, 0, 10)", "write 'cosine' alone"),
        ("cosine(1, 0)", "cosine: missing a required argument: 'steps'"),
        ("sgdr(1, 0, 5, mult=2)", "sgdr: .*unexpected keyword argument 'mult'"),
        ("sgdr(1, 0, 5, growth=2, growth=3)", "twice|repeated"),
        ("sgdr('1', 0, 5)", "sgdr: high must be a number, got str"),
        ("cosine", "a function that is not called"),
        ("[1, 2]", "got list"),
        ("2(3)", "can be called"),
        ("step % 2", "unexpected '%'"),
        ("1 / 0", "finite"),
        ("(-8) ** 0.5", "finite"),
        ("9**9**9**9", "finite"),
        ("1" + "0" * 400, "too large"),
        ("[(0, 1)] * 10**10", "got list"),
        ("'a' * 10", "got str"),
        ("step([1, 2])", "got list"),
        ("1j", "not allowed"),
        ("step if 1 else 2", "not allowed"),
        ("minimum(*[1, 2])", "not allowed"),
        ("__import__('os')", "unexpected '_'"),
        ("step\x00", "unexpected"),
        ("\x1b[2J", r"unexpected '\\x1b'"),
        pytest.param("(" * 5000 + "1" + ")" * 5000, "nested", id="brackets"),
        pytest.param("[" * 5000 + "1" + "]" * 5000, "nested", id="lists"),
        pytest.param("-" * 100_000 + "1", "nested", id="signs"),
        pytest.param("1+" * 9000 + "1", "nested", id="sum"),
        pytest.param("0x1e-" * 100_000 + "1", "10,000 nodes", id="hex"),
        pytest.param("a" + ".e1" * 100_000, "10,000 nodes", id="attributes"),
        pytest.param("step" + "(1)" * 100_000, "10,000 nodes", id="calls"),
        pytest.param(" " * 8_000_000 + "1", "at most 8,000,000", id="long"),
    ],
)
def test_whatever_is_wrong_is_a_value_error_that_says_what(text, message):
    with pytest.raises(ValueError, match=message) as caught:
        pace.parse(text)
    assert len(str(caught.value)) < 400
    assert str(caught.value).isprintable()


TOKENS = [
    *(name + "(" for name in PLAN_NAMES),
    *[
        "step",
        "(",
        ")",
        ")",
        ")",
        "[",
        "]",
        ",",
        ",",
        ",",
        "+",
        "-",
        "*",
        "/",
        "//",
        "**",
        "0",
        "1",
        "2.5",
        "1e308",
        "-1",
        "True",
        "None",
        "'hold'",
        "warmup=",
        "shape=",
        ".",
    ],
]


@given(st.lists(st.sampled_from(TOKENS), max_size=14).map(" ".join) | st.text())
def test_fuzzed_text_gives_a_schedule_or_a_value_error(text):
    s = None
    with contextlib.suppress(ValueError):
        s = pace.parse(text)
    assert s is None or pace.parse(repr(s)) == s
