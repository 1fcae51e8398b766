"""Answers a prompt, a file of prompts, or a conversation, with the template that the model was trained on.

python sample.py --init runs/x --prompt "Name three colours."
python sample.py --init runs/x --chat
python sample.py --init runs/x --prompts questions.txt > answers.jsonl
"""

import flags

if __name__ == "__main__":
    options = flags.from_command_line("sample", __doc__)

import json
import sys
from collections.abc import Iterator
from itertools import chain

from config import Options
from corpus.examples import Example, as_text, read_examples
from corpus.labels import last_user_text
from device import DataParallel, Device
from inference.engine import Engine
from inference.generate import check_prompts, context_of, generate, stream
from pretrained.build import build_model
from pretrained.hub import newest_run
from pretrained.open import open_pretrained
from pretrained.read import merged
from pretrained.template import Message, template_of_options, user_message
from util import UserError, say, short_errors


def load(device: Device, options: Options) -> Engine:
    weights, tokenizer = open_pretrained(options.init or newest_run(), options)
    template = template_of_options(tokenizer, options)
    # A repetition penalty depends on the logits' sign, so it needs the head as it is.
    model = build_model(merged(weights), DataParallel(device), options, False, centre=options.repetition_penalty == 1)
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
    elif len(prompt) + len(tokens) == context_of(engine, options):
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
    context = context_of(engine, options)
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


def unanswered(example: Example) -> list[Message]:
    messages = example.messages if example.document is None else [user_message(example.document)]
    return messages[:-1] if messages and messages[-1]["role"] == "assistant" else messages


def answer_file(path: str, device: Device, options: Options) -> None:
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
    for example, answer in zip(examples, generate(engine, prompts, options), strict=True):
        print(json.dumps({"prompt": last_user_text(unanswered(example)), "answer": answer}, ensure_ascii=False))


def one_message(options: Options) -> Message:
    if options.prompt is None and sys.stdin.isatty():
        say("Type a prompt, then Ctrl-D. Or see --prompt and --chat.")
    prompt = sys.stdin.read().rstrip("\r\n") if options.prompt is None else options.prompt
    if not (prompt + options.input).strip():
        raise UserError("the prompt is empty; give --prompt TEXT, --prompts FILE or --chat")
    return user_message(as_text(prompt, "the prompt"), as_text(options.input, "the input"))


def main(options: Options) -> None:
    if options.prompts and (options.prompt or options.input or options.chat):
        raise UserError("--prompts answers a file, and cannot go with --prompt, --input or --chat; drop one")
    if options.temperature == 0 and (options.top_k > 1 or options.top_p < 1):
        say("top_k and top_p do nothing at temperature 0, which is greedy; to sample, pass --temperature 0.8")
    device = Device(options)
    if options.prompts:
        answer_file(options.prompts, device, options)
    elif options.chat:
        chat(load(device, options), options)
    else:
        message = one_message(options)
        engine = load(device, options)
        print_answer(engine, engine.template.prompt_ids([message]), options)


if __name__ == "__main__":
    sys.stdout.reconfigure(encoding="utf-8")  # type: ignore[union-attr]  # a redirected file is UTF-8 on Windows too
    with short_errors():
        main(options)
