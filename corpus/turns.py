"""The prompt and answer of each turn of a conversation, in time that grows with its length and not with the square."""

from collections.abc import Iterator
from contextlib import suppress

from pretrained.template import Message, Template
from util import UserError

FEW_TURNS = 3  # up to this many, it is no slower to render each with all that came before it


def added_texts(template: Template, messages: list[Message], turns: list[int], tools: list | None) -> list | None:
    """The prompt and answer that each turn adds to the text before it. None if the template rewrites the past.

    Each exchange is rendered after the first one alone. One rendering of them all then checks the sum."""
    first = messages[: turns[0] + 1]
    with suppress(UserError):  # a template may refuse the shortened conversation
        texts = [template.turn_texts(first, tools)]
        opening = "".join(texts[0])
        for previous, turn in zip(turns, turns[1:], strict=False):
            prompt, answer = template.turn_texts(first + messages[previous + 1 : turn + 1], tools)
            if not prompt.startswith(opening):
                return None
            texts.append((prompt.removeprefix(opening), answer))
        if "".join(map("".join, texts)) == "".join(template.turn_texts(messages[: turns[-1] + 1], tools)):
            return texts
    return None


def ids_of_turns(
    template: Template, messages: list[Message], turns: list[int], tools: list | None
) -> Iterator[tuple[list[int], list[int]]]:
    """What template.turn_ids gives for the conversation up to each of these messages."""
    hide, encode = template.tokenizer.hide_controls, template.tokenizer.encode_rendered
    texts = added_texts(template, hide(messages), turns, hide(tools)) if len(turns) > FEW_TURNS else None
    if texts is None:
        for turn in turns:
            yield template.turn_ids(messages[: turn + 1], tools)
        return
    history: list[int] = []  # all before the last answer's stop token, which no token can span
    stop = ""
    for prompt, answer in texts:
        yield history + encode(stop + prompt), encode(answer, continues=True)
        history += encode(stop + prompt + answer)[:-1]
        stop = next(token for token in template.stop_tokens if answer.endswith(token))
