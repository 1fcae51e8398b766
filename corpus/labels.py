"""The one place where labels are made: an example becomes tokens, with -100 on all but its answers."""

from collections import Counter
from typing import NamedTuple

from config import DataOptions
from corpus.examples import Example
from pretrained.template import Message, Template
from util import NO_LABEL


class Labelled(NamedTuple):
    input_ids: list[int]
    labels: list[int]  # unshifted
    group: str  # the prompt; examples that share one stay on one side of the validation split
    question: tuple[int, str, list[str], list[str]]  # the last answer's start, the user's turn, gold answers, sources


class Labeller:
    """Counts what it leaves out or shortens, by reason."""

    def __init__(self, template: Template, options: DataOptions, context_length: int) -> None:
        self.template, self.options, self.context_length = template, options, context_length
        self.left_out: Counter[str] = Counter()
        self.shortened: Counter[str] = Counter()

    def leave_out(self, reason: str) -> list[Labelled]:
        self.left_out[reason] += 1
        return []

    def label(self, example: Example) -> list[Labelled]:
        if example.document is not None:
            return self.label_document(example.document)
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
        group = "\n".join([message["content"] for message in messages[: turns[0]]])
        if not group.strip():
            return self.leave_out("blank prompt")
        return self.label_turns(example, turns, group) or self.leave_out("too long")

    def label_turns(self, example: Example, turns: list[int], group: str) -> list[Labelled]:
        """A turn extends the example before it if its prompt does. If the template rewrote the past, it starts anew."""
        results: list[Labelled] = []
        for turn in turns:
            messages = example.messages[: turn + 1]
            prompt, answer = self.template.turn_ids(messages, example.tools)
            room = self.context_length - len(prompt)
            if len(answer) > room and not (self.options.truncate and room > 0):
                self.shortened["lost its later turns"] += bool(results)
                break
            labels = []
            if results and prompt[: len(results[-1].input_ids)] == results[-1].input_ids:
                labels = results.pop().labels
            labels += (
                prompt[len(labels) :] if self.options.train_on_prompt else [NO_LABEL] * (len(prompt) - len(labels))
            )
            is_last = turn == len(example.messages) - 1
            gold = (example.answers, example.sources) if is_last else ([messages[-1]["content"]], [])
            question = (len(prompt), last_user_text(messages), *gold)
            results.append(Labelled(prompt + answer[:room], labels + answer[:room], group, question))
            if len(answer) > room:
                self.shortened["cut"] += 1
                break
        return results

    def label_document(self, text: str) -> list[Labelled]:
        """Each piece starts on the last token of the one before, since nothing predicts an example's first token."""
        if not text.strip():
            return self.leave_out("blank text")
        tokenizer = self.template.tokenizer
        ids = tokenizer.encode_rendered(tokenizer.bos) + tokenizer.encode(text) + tokenizer.stop_ids[:1]
        pieces = [ids[start : start + self.context_length] for start in range(0, len(ids) - 1, self.context_length - 1)]
        group = text[:1000]
        return [
            Labelled(piece, [NO_LABEL, *piece[1:]] if index else piece, group, (1, "", [], []))
            for index, piece in enumerate(pieces)
        ]

    def adopt(self, ids: list[int], labels: list[int]) -> list[Labelled]:
        """Takes tokens and labels that a user's own code made."""
        is_long = len(ids) > self.context_length
        ids, labels = (
            ids[: self.context_length],
            (ids if self.options.train_on_prompt else labels)[: self.context_length],
        )
        starts = [at for at in range(1, len(ids)) if labels[at] != NO_LABEL and (at == 1 or labels[at - 1] == NO_LABEL)]
        if not starts or (is_long and not self.options.truncate):
            return self.leave_out("too long" if is_long else "no answer to train on")
        self.shortened["cut"] += is_long
        decode, start = self.template.tokenizer.decode, starts[-1]
        answer = decode([token for token in labels[start:] if token not in (NO_LABEL, *self.template.stop_ids)])
        prompt = decode(ids[:start])
        return [Labelled(ids, labels, prompt, (start, prompt, [answer], []))]


def last_user_text(messages: list[Message]) -> str:
    for message in reversed(messages):
        if message["role"] == "user":
            return message["content"]
    return ""
