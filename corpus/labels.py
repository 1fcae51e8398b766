"""The one place where labels are made: an example becomes tokens, with -100 on all but its answers."""

from collections import Counter
from collections.abc import Iterable
from typing import NamedTuple

from config import DataOptions
from corpus.examples import Example
from corpus.turns import ids_of_turns
from pretrained.template import Message, Template
from util import NO_LABEL, UserError

END_OF_TEXT = "<|endoftext|>"  # files end with it whichever model they were written for
# What meta.json counts rows by: two kinds of reason, two kinds of field, and phrases that complete "3 rows ...".
COUNTED = ("left_out", "shortened", "unused", "answer_columns", "notes")
RUN_TOGETHER = "are instructions or chats, whose turns the template plain joins with nothing between"
MESSAGE_FIELDS = {"role", "content", "instruction", "input", "weight", "tool_calls", "reasoning_content"}


class Keys(NamedTuple):
    """The texts whose hashes decide which side of the validation split an example is on."""

    ask: str  # what the user asks first. Examples that share it stay on one side
    opening: str  # all before the first answer, which orders those groups
    detail: str  # all that the user says, which makes the groups if those by `ask` are too large to hold out


class Labelled(NamedTuple):
    input_ids: list[int]
    labels: list[int]  # unshifted
    keys: Keys
    question: tuple[int, str, list[str], list[str]]  # the last answer's start, the user's turn, gold answers, sources


def keys_of(messages: list[Message], turns: list[int]) -> Keys:
    opening = "\n".join([message["content"] for message in messages[: turns[0]]])
    if len(messages) == 2:
        return Keys(opening, opening, opening)
    users = [index for index, message in enumerate(messages) if message["role"] == "user"]
    first_reply = next((turn for turn in turns if users and turn > users[0]), 0)  # a greeting may come before it
    ask = "\n".join(messages[index]["content"] for index in users if index < first_reply) or opening
    return Keys(ask, opening, "\n".join(messages[index]["content"] for index in users))


def last_user_text(messages: list[Message]) -> str:
    for message in reversed(messages):
        if message["role"] == "user":
            return message["content"]
    return ""


class Labeller:
    """Counts all that it leaves out, shortens or changes, by reason."""

    def __init__(self, template: Template, options: DataOptions, context_length: int) -> None:
        self.template, self.options, self.context_length = template, options, context_length
        self.tokenizer = template.tokenizer
        self.counts: dict[str, Counter[str]] = {kind: Counter() for kind in COUNTED}
        self.left_out, self.shortened, self.unused, self.answer_columns, self.notes = self.counts.values()
        self.too_long: list[Keys] = []

    def leave_out(self, reason: str) -> list[Labelled]:
        self.left_out[reason] += 1
        return []

    def label(self, example: Example) -> list[Labelled]:
        for field in example.unused:
            self.unused[field] += 1
        if example.answer_column:
            self.answer_columns[example.answer_column] += 1
        if example.unwanted:
            return self.leave_out(example.unwanted)
        if example.tokens:
            return self.adopt(*example.tokens)
        if example.document is not None:
            return self.label_document(example.document)
        try:
            return self.label_conversation(example)
        except UserError as error:
            raise UserError(f"{example.place}: {error}".removeprefix(": ")) from error

    def label_conversation(self, example: Example) -> list[Labelled]:
        messages = example.messages
        turns = [
            turn
            for turn in range(1, len(messages))
            if messages[turn]["role"] == "assistant" and messages[turn].get("weight", 1)
        ]
        if not turns:
            return self.leave_out("no answer to train on")
        turns = [turn for turn in turns if messages[turn]["content"].strip() or "tool_calls" in messages[turn]]
        if not turns:
            return self.leave_out("blank answer")
        if "<nooutput>" in messages[-1]["content"]:  # Alpaca's mark for a task that text cannot answer
            return self.leave_out("<nooutput>")
        keys = keys_of(messages, turns)
        if not keys.opening.strip():
            return self.leave_out("blank prompt")
        if example.is_completion and turns == [len(messages) - 1]:
            ids: Iterable = [self.completion_ids(example)]
        else:
            ids = ids_of_turns(self.template, messages, turns, example.tools)
            self.note_typed_controls([message["content"] for message in messages])
        if results := self.label_turns(example, turns, ids, keys):
            self.note_what_is_not_trained(example, turns)
            return results
        self.too_long.append(keys)
        return self.leave_out("too long")

    def label_turns(self, example: Example, turns: list[int], ids: Iterable, keys: Keys) -> list[Labelled]:
        """A turn extends the example before it if its prompt does. If the template rewrote the past, it starts anew."""
        results: list[Labelled] = []
        for turn, (prompt, answer) in zip(turns, ids, strict=True):
            room = self.context_length - len(prompt)
            if len(answer) > room and not (self.options.truncate and room > 0):
                self.shortened["lost its later turns"] += bool(results)
                break
            labels = []
            if results and prompt[: len(results[-1].input_ids)] == results[-1].input_ids:
                labels = results.pop().labels
            new = prompt[len(labels) :]
            labels += new if self.options.train_on_prompt else [NO_LABEL] * len(new)
            messages = example.messages[: turn + 1]
            is_last = len(messages) == len(example.messages)
            gold = (example.answers, example.sources) if is_last else ([messages[-1]["content"]], [])
            question = (len(prompt), last_user_text(messages), *gold)
            results.append(Labelled(prompt + answer[:room], labels + answer[:room], keys, question))
            if len(answer) > room:
                self.shortened["cut"] += 1
                break
        return results

    def note_typed_controls(self, texts: list[str]) -> None:
        if any(map(self.tokenizer.spells_a_control, texts)):
            self.notes["spell a control token, which stays text"] += 1

    def note_what_is_not_trained(self, example: Example, turns: list[int]) -> None:
        messages = example.messages
        for note in example.notes:
            self.notes[note] += 1
        if self.template.name == "plain" and not example.is_completion:
            self.notes[RUN_TOGETHER] += 1
        for field in set().union(*messages) - MESSAGE_FIELDS:
            self.unused[f"a message's {field}"] += field not in self.template.body
        if turns[-1] < len(messages) - 1:
            self.notes["have turns after their last trained answer, which are dropped"] += 1
        if len(messages) > 2 and sum(message["role"] == "assistant" for message in messages[: turns[-1]]) >= len(turns):
            self.notes["have an assistant's turn that is masked, blank or in the prompt, and is not trained"] += 1
        if "reasoning_content" in messages[turns[-1]]:
            self.notes["have reasoning, which is trained before the answer"] += 1

    def without_stop(self, text: str) -> tuple[str, list[int]]:
        """The text before any stop tokens that it ends with, and the first of those that the model stops at."""
        stop_ids: list[int] = []
        while stop := next(filter(text.rstrip().endswith, [*self.template.stop_tokens, END_OF_TEXT]), None):
            text = text.rstrip().removesuffix(stop)
            stop_ids = [self.tokenizer.whole_tokens[stop]] if stop in self.template.stop_tokens else stop_ids
        return text, stop_ids

    def is_formatted(self, text: str) -> bool:
        """Text that begins or ends with a control token has been through a template already."""
        text, controls = text.strip(), (*self.tokenizer.controls, END_OF_TEXT)
        return text.startswith(controls) or text.endswith(controls)

    def formatted_ids(self, text: str) -> list[int]:
        """Its markers become tokens, and it opens with one BOS if the model expects any."""
        self.notes["are formatted already, so their markers are tokens and no template is added"] += 1
        bos = self.tokenizer.bos
        while bos and text.lstrip().startswith(bos):
            text = text.lstrip().removeprefix(bos)
        return self.tokenizer.encode_rendered(bos + text)

    def completion_ids(self, example: Example) -> tuple[list[int], list[int]]:
        *earlier, request, reply = example.messages
        prompt, (answer, stop_ids) = request["content"], self.without_stop(reply["content"])
        if example.answers[0] == reply["content"]:
            example.answers = [answer, *example.answers[1:]]
        has_markers = self.tokenizer.control.search(prompt + answer if self.template.name == "plain" else prompt)
        if has_markers and (example.was_closed or self.is_formatted(prompt) or self.is_formatted(reply["content"])):
            if earlier or example.tools:
                raise UserError("its prompt is formatted already, so no system message, history or tools can be added")
            answer_ids = self.tokenizer.encode_rendered(answer, continues=True)
            return self.formatted_ids(prompt), answer_ids + (stop_ids or self.template.stop_ids[:1])
        self.note_typed_controls([prompt, answer])
        return self.template.turn_ids([*earlier, request, reply | {"content": answer}], example.tools)

    def label_document(self, text: str) -> list[Labelled]:
        """Each piece starts on the last token of the one before, since nothing predicts an example's first token."""
        tokenizer, (body, stop_ids) = self.tokenizer, self.without_stop(text)
        if not body.strip():
            return self.leave_out("blank text")
        if self.is_formatted(text):
            ids = self.formatted_ids(body)
        else:
            ids = tokenizer.encode_rendered(tokenizer.bos) + tokenizer.encode(text)
            self.note_typed_controls([text])
        ids += stop_ids or tokenizer.stop_ids[:1]
        pieces = [ids[start : start + self.context_length] for start in range(0, len(ids) - 1, self.context_length - 1)]
        self.notes["are longer than the context, and are split into pieces"] += len(pieces) > 1
        keys = Keys(text[:1000], text[:1000], text[:1000])
        return [
            Labelled(piece, [NO_LABEL, *piece[1:]] if index else piece, keys, (1, "", [], []))
            for index, piece in enumerate(pieces)
        ]

    def adopt(self, ids: list[int], labels: list[int]) -> list[Labelled]:
        """Takes tokens and labels that a user's own code made."""
        is_long = len(ids) > self.context_length
        labels = ids if self.options.train_on_prompt else labels
        ids, labels = ids[: self.context_length], labels[: self.context_length]
        starts = [at for at in range(1, len(ids)) if labels[at] != NO_LABEL and (at == 1 or labels[at - 1] == NO_LABEL)]
        if not starts or (is_long and not self.options.truncate):
            return self.leave_out("too long" if is_long else "no answer to train on")
        self.shortened["cut"] += is_long
        decode, start = self.tokenizer.decode, starts[-1]
        answer = decode([token for token in labels[start:] if token not in (NO_LABEL, *self.template.stop_ids)])
        prompt = decode(ids[:start])
        return [Labelled(ids, labels, Keys(prompt, prompt, prompt), (start, prompt, [answer], []))]
