"""Answers a prompt, a file of prompts, or a conversation, with the template that the model was trained on.

python sample.py --init runs/x --prompt "Name three colours."
python sample.py --init runs/x --chat
python sample.py --init runs/x --prompts questions.txt > answers.jsonl
python sample.py --init runs/x --prompt "Where is my parcel?" --candidates labels.txt
"""

import flags

if __name__ == "__main__":
    options = flags.from_command_line("sample", __doc__)

import json
import sys
from collections.abc import Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

from config import Options
from corpus.answered import answered_row, unanswered
from corpus.carried_columns import carried_columns
from corpus.examples import read_examples
from corpus.labels import last_user_text
from corpus.values import as_text
from device import DataParallel, Device
from inference.candidates import read_candidates
from inference.choose import choice_probabilities
from inference.engine import Engine
from inference.generate import check_prompts, generate, stream
from pretrained.build import build_model
from pretrained.hub import newest_run
from pretrained.open import context_of, open_pretrained
from pretrained.read import for_inference
from pretrained.template import Message, template_of_options, user_message
from util import UserError, say, short_errors


def load(device: Device, options: Options) -> Engine:
    weights, tokenizer = open_pretrained(options.init or newest_run(), options)
    template = template_of_options(tokenizer, options)
    # A repetition penalty depends on the logits' sign, so it needs the head as it is.
    centre = options.repetition_penalty == 1
    model = build_model(for_inference(weights), DataParallel(device), options, False, centre)
    engine = Engine(model, template, device)
    if options.fast:
        from fast import accelerate_inference

        engine = accelerate_inference(engine, options)
    return engine


def print_answer(engine: Engine, prompt: list[int], options: Options) -> str:
    """Prints it as it is written. A character can span tokens, and decodes as U+FFFD until its last has come."""
    tokens, text, shown = [], "", 0
    for _, token in stream(engine, {0: prompt}, options):
        tokens.append(token)
        text = engine.template.tokenizer.decode(tokens)
        ready = text.rstrip("\ufffd")[shown:]
        print(ready, end="", flush=True)
        shown += len(ready)
    print(text[shown:], flush=True)
    if len(tokens) == options.max_new_tokens:
        say(f"(cut at {len(tokens)} tokens; --max_new_tokens allows more)")
    elif len(prompt) + len(tokens) == context_of(engine.model.config, options):
        say("(cut where the context is full)")
    return text


def typed_lines() -> Iterator[str]:
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        yield line.rstrip("\r\n")


def chat(engine: Engine, options: Options) -> None:
    context = context_of(engine.model.config, options)
    longest = context - min(options.max_new_tokens, context // 2)  # the history must leave room for an answer
    history: list[Message] = []
    say("Type a message. Ctrl-D ends the chat.")
    opening = user_message(options.prompt or "", options.input)
    for message in chain([opening], map(user_message, typed_lines())):
        if not message["content"].strip():
            continue
        try:
            as_text(message["content"], "the message")
            check_prompts([engine.template.prompt_ids([message])], context)
        except UserError as error:  # the conversation so far is not lost
            say(f"error: {error}")
            continue
        history.append(message)
        while len(prompt := engine.template.prompt_ids(history)) > longest and len(history) > 1:
            del history[:2]
            say("(the context is full, so the oldest turn is forgotten)")
        history.append({"role": "assistant", "content": print_answer(engine, prompt, options)})


def answer_fields(engine: Engine, prompts: list[list[int]], options: Options) -> list[dict[str, Any]]:
    if not options.candidates:
        return [{"answer": answer} for answer in generate(engine, prompts, options)]
    choices = choice_probabilities(engine, prompts, read_candidates(options.candidates[0]), options)
    return [{"answer": next(iter(probabilities)), "probabilities": probabilities} for probabilities in choices]


def answer_file(path: str, device: Device, options: Options) -> list[dict[str, Any]]:
    if not options.columns and (run := flags.run_behind(options.init or newest_run())):
        options = replace(options, columns=carried_columns(flags.options_of_run(run), path))
    examples = list(read_examples(path, options, need_answers=False))
    if not examples:
        raise UserError(f"{path} holds no prompt")
    engine = load(device, options)
    prompts = []
    for number, example in enumerate(examples, 1):
        if not last_user_text(messages := unanswered(example)).strip():
            raise UserError(f"{path}: prompt {number} is blank; fill it in or remove its row")
        # As training writes it, which refuses a template that would drop the tools or the system prompt.
        prompts.append(engine.template.turn_ids([*messages, {"role": "assistant", "content": "?"}], example.tools)[0])
    answers = answer_fields(engine, prompts, options)
    return [answered_row(example, options.columns, answer) for example, answer in zip(examples, answers, strict=True)]


def one_message(options: Options) -> Message:
    if options.prompt is None and sys.stdin.isatty():
        say("Type a prompt, then Ctrl-D. Or see --prompt and --chat.")
    prompt = sys.stdin.read().rstrip("\r\n") if options.prompt is None else options.prompt
    if not (prompt + options.input).strip():
        raise UserError("the prompt is empty; give --prompt TEXT, --prompts FILE or --chat")
    return user_message(as_text(prompt, "the prompt"), as_text(options.input, "the input"))


def check_options(options: Options) -> None:
    if options.prompts and (options.prompt or options.input or options.chat):
        raise UserError("--prompts answers a file, and cannot go with --prompt, --input or --chat; drop one")
    if options.candidates and (options.chat or options.temperature):
        raise UserError("--candidates takes the likeliest of a list; give no --chat or --temperature")
    if len([read_candidates(file) for file in options.candidates]) > 1:
        raise UserError("--candidates takes one file, with one candidate a line")
    if options.temperature == 0 and (options.top_k > 1 or options.top_p < 1):
        say("top_k and top_p do nothing at temperature 0, which is greedy; to sample, pass --temperature 0.8")


def main(options: Options) -> Any:
    """Returns what it prints: the answer, a row for a choice from a list, or a list of rows for a file of prompts."""
    check_options(options)
    device = Device(options)
    if options.chat:
        return chat(load(device, options), options)
    if options.prompts:
        rows = answer_file(options.prompts, device, options)
        for row in rows:
            print(json.dumps(row, ensure_ascii=False))
        return rows
    message = one_message(options)
    engine = load(device, options)
    prompt = engine.template.prompt_ids([message])
    if not options.candidates:
        return print_answer(engine, prompt, options)
    row = {"prompt": message["content"]} | answer_fields(engine, [prompt], options)[0]
    print(json.dumps(row, ensure_ascii=False))
    return row


if __name__ == "__main__":
    # A redirected file is UTF-8 on Windows too, and half a character in a row's own field stays a JSON escape.
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    with short_errors():
        main(options)
