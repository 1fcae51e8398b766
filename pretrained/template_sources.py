"""Templates as Jinja source: the built-in ones, and the settings that are written into any.

A setting that is part of the source holds wherever the saved model goes: here, in transformers and in llama.cpp."""

import json
import re
from datetime import datetime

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
FIXED_DATE = "{%- macro strftime_now(format) %}{{ DATES.get(format, '2024-07-26') }}{% endmacro -%}\n"
# --system and --enable_thinking are each one line at the top, which ends in a comment that names the option.
SETTING = re.compile(r"^{%-.*{# --(system|enable_thinking) #}\n", re.MULTILINE)


def with_fixed_date(source: str) -> str:
    """Llama 3.2's template writes today's date, and tomorrow's resume must see the same tokens."""
    if "strftime_now" not in source or "macro strftime_now" in source:
        return source
    dates = {form: datetime(2024, 7, 26).strftime(form) for form in re.findall(r"strftime_now\(.(.*?).\)", source)}
    return FIXED_DATE.replace("DATES", repr(dates)) + source


def settings_in(source: str) -> dict[str, str]:
    """Each setting's line, by its option's name."""
    return {line[1]: line[0] for line in SETTING.finditer(source)}


def system_line(text: str) -> str:
    escaped = text.translate(str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n", "\r": r"\r"}))
    with_system = "[{'role': 'system', 'content': \"" + escaped + '"}] + messages'
    return "{%- if messages[0].role != 'system' %}{% set messages = " + with_system + " %}{% endif %}{# --system #}\n"


def thinking_line(enabled: bool) -> str:
    return "{%- set enable_thinking = " + json.dumps(enabled) + " %}{# --enable_thinking #}\n"
