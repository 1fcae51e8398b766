"""Templates write a conversation as the text that a model sees. Each is Jinja, as transformers stores them."""

import json
import re
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

from jinja2 import TemplateSyntaxError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from config import DataOptions
from pretrained.text_files import decoded
from pretrained.tokenizer import Tokenizer
from util import UserError

Message = dict[str, Any]

ALPACA = r"""{%- for message in messages %}
  {%- if message.role == 'system' %}
    {{- message.content + '\n\n' }}
  {%- elif message.role == 'assistant' %}
    {{- message.content + eos_token + ('' if loop.last else '\n\n') }}
  {%- else %}
    {%- if 'user' not in messages[:loop.index0] | map(attribute='role') %}
      {{- 'Below is an instruction that describes a task' }}
      {{- ', paired with an input that provides further context' if message.input else '' }}
      {{- '. Write a response that appropriately completes the request.\n\n' }}
    {%- endif %}
    {{- '### Instruction:\n' + message.get('instruction', message.content) + '\n\n' }}
    {{- '### Input:\n' + message.input + '\n\n' if message.input else '' }}
    {{- '### Response:\n' }}
  {%- endif %}
{%- endfor %}"""
PLAIN = r"""{%- for message in messages %}
  {{- message.content + {'system': '\n\n', 'assistant': eos_token}.get(message.role, '') }}
{%- endfor %}"""
CHATML = r"""{%- for message in messages %}
  {{- '<|im_start|>' + message.role + '\n' + message.content + '<|im_end|>\n' }}
{%- endfor %}
{{- '<|im_start|>assistant\n' if add_generation_prompt else '' }}"""
BUILT_IN = {"alpaca": ALPACA, "plain": PLAIN, "chat": CHATML}
BOS = "{{- bos_token }}\n"
# Llama 3.2's template writes today's date, and tomorrow's resume must see the same tokens.
FIXED_DATE = "{%- macro strftime_now(format) %}{{ DATES.get(format, '2024-07-26') }}{% endmacro -%}\n"
# --system and --enable_thinking are each one line at the top of the source, so they hold wherever the template runs.
SYSTEM = "{%- if messages[0].role != 'system' %}{% set messages = [{'role': 'system', 'content': TEXT}] + messages %}"
SYSTEM += "{% endif %}{# --system #}\n"
THINKING = "{%- set enable_thinking = SWITCH %}{# --enable_thinking #}\n"
SETTING = re.compile(r"^{%-.*{# --(system|enable_thinking) #}\n", re.MULTILINE)


def user_message(prompt: str, input: str = "") -> Message:
    """Chat templates read `content`, which holds both fields. Alpaca's reads them apart."""
    if not (prompt.strip() and input.strip()):
        return {"role": "user", "content": input if input.strip() else prompt}
    return {"role": "user", "content": f"{prompt}\n\n{input}", "instruction": prompt, "input": input}


def refuse(message: str) -> NoReturn:
    raise ValueError(message)


def to_json(value: Any, ensure_ascii: bool = False, **layout: Any) -> str:
    """Jinja's own filter escapes HTML, which transformers' does not."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **layout)


def with_fixed_date(source: str) -> str:
    """Writes the date into the template, so that it holds in transformers too."""
    if "strftime_now" not in source or "macro strftime_now" in source:
        return source
    dates = {form: datetime(2024, 7, 26).strftime(form) for form in re.findall(r"strftime_now\(.(.*?).\)", source)}
    return FIXED_DATE.replace("DATES", repr(dates)) + source


def settings_in(source: str) -> dict[str, str]:
    return {line[1]: line[0] for line in SETTING.finditer(source)}


def jinja_string(text: str) -> str:
    return '"' + text.translate(str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"})) + '"'


class Template:
    def __init__(self, tokenizer: Tokenizer, name: str, source: str) -> None:
        self.tokenizer, self.name = tokenizer, name
        self.settings, self.body = settings_in(source), with_fixed_date(SETTING.sub("", source))
        top = "".join(self.settings.values())
        self.source = top + self.body
        sandbox = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = to_json
        sandbox.globals.update(tokenizer.named, raise_exception=refuse)
        try:  # {% generation %} marks answers for transformers, and writes nothing
            body = re.sub(r"({%-?\s*(?:end)?)generation(?=\s*-?%})", r"\1with", self.body)
            self.jinja = sandbox.from_string(tokenizer.hide_controls(top) + body)
        except TemplateSyntaxError as error:
            raise UserError(f"the template {name} is not valid Jinja, at line {error.lineno}: {error}") from error
        trial = self.render([user_message("QUESTION"), {"role": "assistant", "content": "ANSWER"}])
        if "ANSWER" not in trial:
            raise UserError(f"the template {name} does not write the answer; it must loop over `messages`")
        ending = trial.rpartition("ANSWER")[2]
        closers = sorted(
            (token for token in tokenizer.whole_tokens if token.strip() and token in ending), key=ending.find
        )
        if not closers:
            raise UserError(
                f"the template {name} ends an answer with {ending!r}, which holds no token to stop at; "
                "write {{ eos_token }} there, or add the template's markers with --add_tokens"
            )
        self.stop_ids: list[int] = list(dict.fromkeys([tokenizer.whole_tokens[closers[0]], *tokenizer.stop_ids]))
        names = {id: token for token, id in tokenizer.whole_tokens.items()}
        self.stop_tokens = [names[id] for id in self.stop_ids]
        # Our own templates copy text as it is, so one rendering with blanks serves every single-turn row, far faster.
        self.is_ours = source.removeprefix(BOS) in BUILT_IN.values()
        self.forms: dict[bool, tuple[list[int], str]] = {}

    def form(self, has_input: bool) -> tuple[list[int], str]:
        """A single-turn prompt with {} for its fields, after the ids of an opening that is the same in every row."""
        if has_input not in self.forms:
            text = self.render([user_message("{0}", "{1}" * has_input)], prompt=True)
            # In GPT-2's vocabulary no token runs from a word into white space, so the text can be cut there.
            opening = text.partition("{0}")[0].rstrip() if self.tokenizer.is_gpt2 else ""
            self.forms[has_input] = self.tokenizer.encode_rendered(opening), text.removeprefix(opening)
        return self.forms[has_input]

    def render(self, messages: list[Message], tools: list | None = None, prompt: bool = False) -> str:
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
        if self.is_ours and len(messages) == 2 and first["role"] == "user" and not tools and "tool_calls" not in last:
            opening, form = self.form("input" in first)
            prompt = form.format(hide(first.get("instruction", first["content"])), hide(first.get("input", "")))
            return opening + encode(prompt), self.tokenizer.encode_continuation(last["content"]) + self.stop_ids[:1]
        messages, tools = hide(messages), hide(tools)
        prompt, whole = self.render(messages[:-1], tools, prompt=True), self.render(messages, tools)
        self.check_nothing_dropped(messages, tools, whole)
        answer = whole[len(prompt) :]
        stop = next((token for token in self.stop_tokens if token in answer), None)
        if not whole.startswith(prompt) or stop is None:
            raise UserError(
                f"the template {self.name} does not write message {len(messages)} as its prompt, an answer and a "
                "stop token, so the answer cannot be found; give another --template"
            )
        return encode(prompt), encode(answer[: answer.rindex(stop) + len(stop)], continues=True)

    def check_nothing_dropped(self, messages: list[Message], tools: list | None, whole: str) -> None:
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
        for index, message in enumerate(messages):
            rewritable = message["role"] == "assistant" and index < len(messages) - 1
            if (
                not (rewritable or self.is_ours) and message["content"].strip() not in whole
            ):  # changed or dropped: see which
                other = [*messages[:index], message | {"content": "?"}, *messages[index + 1 :]]
                if self.render(other, tools) == whole:
                    raise UserError(
                        f"the template {self.name} drops {message['role']} messages; give another --template"
                    )


def template_for_instructions(tokenizer: Tokenizer) -> str:
    """The model's own, unless it was last trained on documents or completions: `plain` would mark no turns."""
    own = load_template(tokenizer, None).name
    return "alpaca" if own == "plain" else own


def load_template(tokenizer: Tokenizer, name: str | None) -> Template:
    """`name` is alpaca, plain, chat or a Jinja file. None is the tokenizer's own template, else alpaca."""
    own = tokenizer.chat_template
    own_name = tokenizer.config.get("trained_template", "chat")
    if own and name in (None, own_name):
        return Template(tokenizer, own_name, own)
    name = name or "alpaca"
    if name in BUILT_IN:
        return Template(tokenizer, name, BOS * bool(tokenizer.bos) + BUILT_IN[name])
    if not Path(name).is_file():
        raise UserError(f"template must be alpaca, chat, plain or a Jinja file, and there is no file {name}")
    with decoded(Path(name).open("rb"), Path(name)) as file:
        return Template(tokenizer, "file", file.read())


def template_of_options(tokenizer: Tokenizer, options: DataOptions) -> Template:
    """The template that --template, --system and --enable_thinking ask for. One that is not given is the model's."""
    template = load_template(tokenizer, options.template)
    settings = settings_in(tokenizer.chat_template or "") | template.settings
    if options.system is not None:
        settings["system"] = SYSTEM.replace("TEXT", jinja_string(options.system)) if options.system.strip() else ""
    if options.enable_thinking is not None:
        if "enable_thinking" not in template.body:
            raise UserError(f"the template {template.name} has no switch for thinking; drop --enable_thinking")
        settings["enable_thinking"] = THINKING.replace("SWITCH", json.dumps(options.enable_thinking))
    source = "".join(sorted(settings.values())) + template.body
    return template if source == template.source else Template(tokenizer, template.name, source)
