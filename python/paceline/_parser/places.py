"""Saying where in a text an error is."""

# How many characters of the text a message quotes, from the error on.
_QUOTED_CHARACTERS = 30


def describe_place(text: str, index: int) -> str:
    """The end of a message about `text[index]`, such as ", at line 2, column 8: 'Trnd(5)))'".

    Lines and columns count from 1. For a text of one line, only the column is given.
    """
    line = text.count("\n", 0, index) + 1
    column = index - text.rfind("\n", 0, index)
    position = f"line {line}, column {column}" if "\n" in text else f"column {column}"
    following_text = text[index : index + _QUOTED_CHARACTERS]
    rest_of_line = following_text.partition("\n")[0]
    return f", at {position}: {rest_of_line!r}"


def describe_ast_place(text: str, line: int, column: int, *, column_is_in_bytes: bool) -> str:
    """As `describe_place`, for a position that `ast` gave when it parsed `text.lstrip()`.

    Args:
        text: The text, with its leading whitespace.
        line: The line, counted from 1.
        column: The offset in that line, counted from 0.
        column_is_in_bytes: Whether the offset counts UTF-8 bytes, as that of a node does. That of
            a SyntaxError counts characters.
    """
    parsed_text = text.lstrip()
    *earlier_lines, line_of_error = parsed_text.split("\n")[:line]
    if column_is_in_bytes:
        bytes_before_error = line_of_error.encode()[:column]
        column = len(bytes_before_error.decode(errors="ignore"))

    leading_whitespace = len(text) - len(parsed_text)
    start_of_line = sum(len(earlier_line) + 1 for earlier_line in earlier_lines)
    index = leading_whitespace + start_of_line + max(column, 0)
    return describe_place(text, min(index, len(text) - 1))
