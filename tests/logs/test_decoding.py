import pytest
from hypothesis import assume, given, strategies as st

from paceline._support.decoding import text_of

PIECES = [*'01,.\n\r\t :=#|"\x1b\x08', "loss", "é", "µ"]


@given(st.lists(st.sampled_from([*PIECES, "█", "损失", "€", "上"])).map("".join))
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_unicode_reads_as_it_was_written(encoding, text):
    assert text_of(text.encode(encoding)) == text


@given(st.lists(st.sampled_from(PIECES)).map("".join))
@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-16-be"])
def test_western_text_needs_no_mark(encoding, text):
    content = f"{text}\n".encode(encoding)
    assume("鵵".encode() not in content)
    assert text_of(content) == f"{text}\n"
    if text[-1:].isascii():  # Any other last byte is taken for part of a cut character.
        assert text_of(text.encode(encoding)) == text


@pytest.mark.parametrize(("encoding", "lost"), [("utf-16", 1), ("utf-32", 1), ("utf-32", 3)])
def test_wide_text_that_was_cut_inside_a_character_keeps_its_names(encoding, lost):
    text = "step,损失\n10,2.5\n"
    assert text_of(text.encode(encoding)[:-lost]) == text


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("lost", [1, 2, 3])
def test_utf_8_that_was_cut_inside_a_character_keeps_its_names(encoding, lost):
    text = "step 10: 损失 2.5 █"
    assert text_of(f"{text}🚀".encode(encoding)[:-lost]) == f"{text}\ufffd"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("lines", [2, 4000])
def test_a_log_that_was_cut_and_then_appended_to_keeps_its_names(encoding, ending, lines):
    text = f"step 10: 损失 2.5{ending}" * lines
    content = f"{text}█".encode(encoding)[:-1] + text.encode()
    assert text_of(content) == f"{text}\ufffd{text}"


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-32-le", "utf-32-be"])
def test_an_emoji_may_hold_the_byte_of_a_line_ending(encoding):
    text = "😊 🌍 started\nstep 10: 损失 2.5\n"
    assert text_of(f"\ufeff{text}".encode(encoding)) == text


def test_a_marked_table_keeps_its_names_when_windows_appends_to_it():
    content = "step,précision,note\n".encode("utf-8-sig") + "10,0.5,repris à 10\n".encode("cp1252")
    assert text_of(content) == "step,précision,note\n10,0.5,repris \ufffd 10\n"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "utf-32"])
@pytest.mark.parametrize("shift", range(4))
def test_a_character_may_lie_across_the_end_of_the_sample(encoding, shift):
    text = " " * shift + "🚀" * 20_000
    assert text_of(text.encode(encoding)) == text


def test_western_text_that_is_also_valid_utf_8_reads_as_that():
    assert text_of("éµµ".encode("cp1252")) == "鵵"
    assert text_of("éµµ\n".encode("cp1252")) == "鵵\n"


@given(st.binary(max_size=8))
def test_stray_bytes_never_cost_the_numbers_before_them(tail):
    assert text_of(b"loss: 2.5\n" + tail).startswith("loss: 2.5\n")


@given(st.sampled_from([b"", b"\xff\xfe", b"\xef\xbb\xbf", b"+/v8"]), st.binary(max_size=9))
def test_any_bytes_give_text(mark, rest):
    assert "\0" not in text_of(mark + rest)
