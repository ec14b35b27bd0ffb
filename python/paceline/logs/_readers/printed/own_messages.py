"""paceline's own messages in what a run printed. They look like training lines, and are none."""

import re

_EVENT_KINDS = "anneal|cut|deadline|nonfinite|peak|pin|plateau|rewarm|rollback|scale|shift|stop"
_EVENT_DETAILS = r" \(.+? = | \(found |, rate \S+ -> |, back to the weights |, going back "
_NOTICES = "updates dropped in all|trying weights from before"

# A message need not begin its line, since it may follow a progress bar. Only those that have a
# number after their step are matched.
_MESSAGE = re.compile(rf"step \d+: (?:(?:{_EVENT_KINDS})(?:{_EVENT_DETAILS})|{_NOTICES})[^\r\n]*")


def without_own_messages(text: str) -> str:
    """The text with those messages taken out. Each line keeps its number."""
    return _MESSAGE.sub("", text)
