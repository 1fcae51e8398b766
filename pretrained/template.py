"""Templates write a conversation as the text that a model sees. Each is Jinja, as transformers stores them."""

import json
import re
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from config import DataOptions
from pretrained.template_sources import BOS, BUILT_IN, SETTING, settings_in, system_line, thinking_line, with_fixed_date
from pretrained.text_files import decoded
from pretrained.tokenizer import THINK, THINK_END, Tokenizer
from util import UserError

Message = dict[str, Any]
TRIAL = [{"role": "user", "content": "QUESTION"}, {"role": "assistant", "content": "ANSWER"}]


def user_message(prompt: str, input: str = "") -> Message:
    """`content` holds both fields, for chat templates. Alpaca's template reads `instruction` and `input`."""
    if not (prompt.strip() and input.strip()):
        return {"role": "user", "content": input if input.strip() else prompt}
    return {"role": "user", "content": f"{prompt}\n\n{input}", "instruction": prompt, "input": input}


def with_reasoning_inline(message: Message) -> Message:
    if not (reasoning := message.get("reasoning_content")):
        return message
    rest = {key: value for key, value in message.items() if key != "reasoning_content"}
    return rest | {"content": f"{THINK}\n{reasoning.strip()}\n{THINK_END}\n\n{message['content']}"}


def is_written(message: Message, text: str) -> bool:
    """Whether the text holds all that the message says. A template may change white space, and move the think tags."""
    parts = re.split(f"{THINK}|{THINK_END}", message["content"]) + [message.get("reasoning_content", "")]
    parts += [str(call["function"].get("name", "")) for call in message.get("tool_calls", ())]
    return all(part in text or "".join(part.split()) in "".join(text.split()) for part in parts)


def refuse(message: str) -> NoReturn:
    raise ValueError(message)


def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML, which transformers' does not."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


class Template:
    def __init__(self, tokenizer: Tokenizer, name: str, source: str) -> None:
        self.tokenizer, self.name = tokenizer, name
        self.settings, self.body = settings_in(source), with_fixed_date(SETTING.sub("", source))
        settings = "".join(self.settings.values())
        self.source = settings + self.body
        self.is_built_in = self.body.removeprefix(BOS) in BUILT_IN.values()
        self.jinja = self.compile(self.body)
        trial = self.render(TRIAL)
        self.stop_ids = self.find_stop_ids(trial)
        names = {id: token for token, id in tokenizer.whole_tokens.items()}
        self.stop_tokens = [names[id] for id in self.stop_ids]
        # What marks the turns must be control tokens, or a message that spells them could forge a turn.
        markers = [token for token in tokenizer.whole_tokens if token in trial and re.fullmatch(r"[<\[].+[>\]]", token)]
        self.tokenizer = tokenizer.with_controls(markers + self.stop_tokens)
        if settings:
            self.jinja = self.compile(self.tokenizer.hide_controls(settings) + self.body)
        self.forms: dict[bool, tuple[list[int], str]] = {}

    def compile(self, source: str) -> jinja2.Template:
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = to_json
        sandbox.globals.update(self.tokenizer.named, raise_exception=refuse)
        try:  # {% generation %} marks answers for transformers, and writes nothing
            compiled = sandbox.from_string(re.sub(r"({%-?\s*(?:end)?)generation(?=\s*-?%})", r"\1with", source))
        except jinja2.TemplateSyntaxError as error:
            raise UserError(f"the template {self.name} is not valid Jinja, at line {error.lineno}: {error}") from error
        compiled.globals = dict(compiled.globals)  # each rendering copies them, and Jinja's ChainMap is slow to copy
        return compiled

    def find_stop_ids(self, trial: str) -> list[int]:
        """The token that ends an answer, and then the model's other stop tokens."""
        if "ANSWER" not in trial:
            raise UserError(f"the template {self.name} does not write the answer; it must loop over `messages`")
        ending, whole_tokens = trial.rpartition("ANSWER")[2], self.tokenizer.whole_tokens
        closers = sorted((token for token in whole_tokens if token.strip() and token in ending), key=ending.find)
        if not closers:
            raise UserError(
                f"the template {self.name} ends an answer with {ending!r}, which holds no token to stop at; "
                "write {{ eos_token }} there, or add the template's markers with --add_tokens"
            )
        return list(dict.fromkeys([whole_tokens[closers[0]], *self.tokenizer.stop_ids]))

    def with_settings(self, options: DataOptions, defaults: dict[str, str] | None = None) -> "Template":
        """With --system and --enable_thinking, where they are given. An empty --system removes the one that it has."""
        settings = (defaults or {}) | self.settings
        if options.system is not None:
            settings["system"] = system_line(options.system) if options.system.strip() else ""
        if options.system:
            messages = [{"role": "system", "content": options.system}, TRIAL[0]]
            self.check_nothing_dropped(messages, None, self.render(messages, prompt=True))
        if options.enable_thinking is not None:
            if "enable_thinking" not in self.body:
                raise UserError(f"the template {self.name} has no switch for thinking; drop --enable_thinking")
            settings["enable_thinking"] = thinking_line(options.enable_thinking)
        source = "".join(sorted(settings.values())) + self.body
        return self if source == self.source else Template(self.tokenizer, self.name, source)

    def render(self, messages: list[Message], tools: list | None = None, prompt: bool = False) -> str:
        if "reasoning_content" not in self.body:
            messages = [with_reasoning_inline(message) for message in messages]
        try:
            return self.jinja.render(messages=messages, tools=tools, add_generation_prompt=prompt)
        except Exception as error:  # a template is a program, and can fail in any way
            raise UserError(f"the template {self.name} refuses this conversation: {error}") from error

    def prompt_ids(self, messages: list[Message]) -> list[int]:
        """What the model is given in order to answer the last message."""
        return self.tokenizer.encode_rendered(self.render(self.tokenizer.hide_controls(messages), prompt=True))

    def turn_ids(self, messages: list[Message], tools: list | None = None) -> tuple[list[int], list[int]]:
        """The ids of the prompt and of the last message, its answer, up to and including the stop token.

        The two are encoded apart, so that no token spans them and the prompt's ids are those of inference."""
        hide, encode = self.tokenizer.hide_controls, self.tokenizer.encode_rendered
        first, last = messages[0], messages[-1]
        if self.is_built_in and len(messages) == 2 and first["role"] == "user" and len(last) == 2 and not tools:
            opening, form = self.form("input" in first)
            prompt = form.format(hide(first.get("instruction", first["content"])), hide(first.get("input", "")))
            return opening + encode(prompt), self.tokenizer.encode_continuation(last["content"]) + self.stop_ids[:1]
        prompt, answer = self.turn_texts(hide(messages), hide(tools))
        return encode(prompt), encode(answer, continues=True)

    def form(self, has_input: bool) -> tuple[list[int], str]:
        """The built-in templates copy text as it is, so one rendering with blanks serves every single-turn row.

        Returns the ids of the opening that all rows share, and the rest of the prompt with {} for the two fields."""
        if has_input not in self.forms:
            text = self.render([user_message("\0", "\1" if has_input else "")], prompt=True)
            opening = text.partition("\0")[0].rpartition(" ")[0].rstrip(" ")
            if opening[-1:].isspace() or not self.tokenizer.splits_before_spaces:
                opening = ""
            form = text.removeprefix(opening).translate(str.maketrans({"{": "{{", "}": "}}", "\0": "{0}", "\1": "{1}"}))
            self.forms[has_input] = self.tokenizer.encode_rendered(opening), form
        return self.forms[has_input]

    def turn_texts(self, messages: list[Message], tools: list | None) -> tuple[str, str]:
        """The prompt that inference gives, and the whole answer with its stop token. Controls are already hidden."""
        prompt, conversation = self.render(messages[:-1], tools, prompt=True), self.render(messages, tools)
        self.check_nothing_dropped(messages[:-1], tools, prompt)
        last = messages[-1]
        answer = conversation[len(prompt) :] if conversation.startswith(prompt) else ""
        if not (answer and is_written(last, answer)):
            answer = self.answer_as_generated(last, prompt)
        stop = next((token for token in self.stop_tokens if token in answer), None)
        if stop is None or not is_written(last, answer):
            what = "with its tool_calls" if "tool_calls" in last else "and a stop token"
            raise UserError(
                f"the template {self.name} does not write message {len(messages)} as its prompt followed by the whole "
                f"answer {what}, so it cannot be trained; give another --template"
            )
        return prompt, answer[: answer.rindex(stop) + len(stop)]

    def answer_as_generated(self, message: Message, prompt: str) -> str:
        """Some templates write a finished turn otherwise than the model must generate it. R1's prompt opens the
        reasoning and its history drops it, and Mistral's moves the system message. Empty if the answer has no place."""
        cue = self.render(TRIAL[:1], prompt=True).rpartition("QUESTION")[2]  # what asks for an answer
        alone = self.render([TRIAL[0], message]).partition("QUESTION" + cue)[2]
        if "tool_calls" in message or (alone and is_written(message, alone)):
            return alone
        content = with_reasoning_inline(message)["content"]
        before, _, after = self.render(TRIAL).rpartition("QUESTION")[2].rpartition("ANSWER")
        if prompt.rstrip().endswith(THINK):
            if THINK_END not in content:
                return f"\n{THINK_END}\n\n{content}{after}"
            return content.lstrip().removeprefix(THINK).lstrip("\n") + after
        if THINK_END in content and THINK_END in cue:
            raise UserError("its answer has reasoning, and the template's thinking is off; pass --enable_thinking true")
        return before.removeprefix(cue) + content + after if before.startswith(cue) and THINK_END in content else ""

    def check_nothing_dropped(self, messages: list[Message], tools: list | None, prompt: str) -> None:
        calls = any("tool_calls" in message for message in messages)
        results = any(message["role"] == "tool" for message in messages)
        if (
            (calls and "tool_calls" not in self.body)
            or (tools and "tools" not in self.body)
            or (results and self.name in ("alpaca", "plain"))
        ):
            raise UserError(
                f"the template {self.name} cannot write tools or tool_calls; "
                "use a model whose chat template can, or give one as --template FILE"
            )
        for index, message in enumerate([] if self.is_built_in else messages):
            if message["role"] != "assistant" and message["content"].strip() not in prompt:  # changed, or dropped?
                other = [*messages[:index], message | {"content": "?"}, *messages[index + 1 :]]
                if self.render(other, tools, prompt=True) == prompt:
                    raise UserError(
                        f"the template {self.name} drops {message['role']} messages; give another --template"
                    )


def own_template(tokenizer: Tokenizer) -> str | None:
    """The name of the template that the model came with, or was last trained with."""
    return tokenizer.config.get("trained_template", "chat") if tokenizer.chat_template else None


def load_template(tokenizer: Tokenizer, name: str | None) -> Template:
    """`name` is alpaca, plain, chat or a Jinja file. None is the tokenizer's own template, else alpaca."""
    name = name or own_template(tokenizer) or "alpaca"
    if tokenizer.chat_template and name == own_template(tokenizer):
        return Template(tokenizer, name, tokenizer.chat_template)
    if name in BUILT_IN:
        return Template(tokenizer, name, BOS * bool(tokenizer.bos) + BUILT_IN[name])
    if not Path(name).is_file():
        raise UserError(f"template must be alpaca, chat, plain or a Jinja file, and there is no file {name}")
    with decoded(Path(name)) as file:
        return Template(tokenizer, "file", file.read())


def template_of_options(tokenizer: Tokenizer, options: DataOptions) -> Template:
    """The template that --template, --system and --enable_thinking ask for. One that is not given is the model's."""
    template = load_template(tokenizer, options.template)
    return template.with_settings(options, settings_in(tokenizer.chat_template or ""))
