"""Tokenizers, templates and labels, held to transformers and tokenizers."""

import json
import random

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors
from toy_tokenizer import CHATML, WITH_TOOLS, make_tokenizer
from transformers import AutoTokenizer

from config import DataOptions, Options
from corpus.examples import Example, to_example
from corpus.labels import Labeller
from corpus.turns import ids_of_turns
from pretrained.encoders import LLAMA3_WORDS
from pretrained.template import Template, load_template, template_of_options, user_message
from pretrained.tokenizer import load_tokenizer
from pretrained.tokenizer_files import save_tokenizer
from util import UserError

LLAMA3_STYLE = """{{- bos_token }}
{{- '<|im_start|>system\\n\\nToday: ' + strftime_now('%d %b %Y') + '<|im_end|>' }}
{%- for message in messages %}
    {{- '<|im_start|>' + message.role + '\\n\\n' + message.content | trim + '<|im_end|>' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n\\n' }}{% endif %}"""
FORGETS_THINKING = """{%- for message in messages %}
    {%- set text = message.content if loop.last else message.content.split('</think>')[-1] %}
    {{- '<|im_start|>' + message.role + '\\n' + text + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"""
LLAMA2_STYLE = """{%- for message in messages %}
    {%- if message.role == 'user' %}{{ bos_token + '[INST] ' + message.content + ' [/INST]' }}
    {%- else %}{{ ' ' + message.content + eos_token }}{% endif %}
{%- endfor %}"""


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def toy_template(folder, source=None, name=None, add_tokens=(), **config):
    make_tokenizer(folder, source, **config)
    if source and "Today" in source:  # as in Llama 3's vocabulary, newlines stay together before a word
        backend = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
        words = pre_tokenizers.Split(tokenizers.Regex(r"\n+| ?\S+"), "isolated")
        backend.pre_tokenizer = pre_tokenizers.Sequence([words, pre_tokenizers.ByteLevel(False, use_regex=False)])
        backend.save(str(folder / "tokenizer.json"))
    return load_template(load_tokenizer(str(folder), add_tokens), name)


def label(template, messages, context_length=1024, **options):
    example = messages if isinstance(messages, Example) else Example(messages)
    return Labeller(template, Options(**options), context_length).label(example)


def trained_text(template, example):
    return template.tokenizer.decode([token for token in example.labels if token != -100])


def their_ids(folder, messages, **keywords):
    return AutoTokenizer.from_pretrained(folder).apply_chat_template(messages, return_dict=False, **keywords)


def test_the_alpaca_prompt_has_its_two_forms(tmp_path):
    template = toy_template(tmp_path)
    assert template.tokenizer.decode(template.prompt_ids([user_message("Add.")])) == (
        "Below is an instruction that describes a task. Write a response that appropriately completes the request."
        "\n\n### Instruction:\nAdd.\n\n### Response:\n"
    )
    assert template.tokenizer.decode(template.prompt_ids([user_message("Add.", "1, 2")])) == (
        "Below is an instruction that describes a task, paired with an input that provides further context. "
        "Write a response that appropriately completes the request."
        "\n\n### Instruction:\nAdd.\n\n### Input:\n1, 2\n\n### Response:\n"
    )


def test_an_answer_of_one_token_has_two_targets(tmp_path):
    template = toy_template(tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    (example,) = label(template, chat("Is it?", "Yes"))
    targets = [theirs.convert_tokens_to_ids("Yes"), theirs.eos_token_id]
    assert example.input_ids[-2:] == targets
    assert example.labels == [-100] * (len(example.input_ids) - 2) + targets


@pytest.mark.parametrize("answer", ["No.", "A much longer answer than the other one."])
def test_each_answer_has_one_trained_stop_token_though_pad_is_eos(tmp_path, answer):
    template = toy_template(tmp_path, pad_token="<|endoftext|>")
    (example,) = label(template, chat("Well?", answer))
    assert trained_text(template, example) == answer + "<|endoftext|>"
    assert example.labels.count(template.stop_ids[0]) == 1


@pytest.mark.parametrize(("name", "prompt", "answer"), [("plain", "Smile:", ") there"), ("alpaca", "Go", "\n\nDone")])
@pytest.mark.parametrize("before", [(), ("Hello:", ")")])
def test_no_token_spans_prompt_and_answer(tmp_path, name, prompt, answer, before):
    template = toy_template(tmp_path, name=name)
    messages = chat(*before, prompt, answer)
    examples = label(template, messages)
    start = examples[-1].question[0]
    assert examples[-1].input_ids[:start] == template.prompt_ids(messages[:-1])
    answers = [message["content"] + "<|endoftext|>" for message in messages[1::2]]
    assert "".join(trained_text(template, example) for example in examples) == "".join(answers)


@pytest.mark.parametrize("source", [CHATML, LLAMA3_STYLE.replace("strftime_now('%d %b %Y')", "'Friday'")])
def test_chat_ids_equal_transformers_and_every_answer_is_trained(tmp_path, source):
    template = toy_template(tmp_path, source, bos_token="<|endoftext|>", add_bos_token=True)
    messages = [{"role": "system", "content": "Be brief."}, *chat(" One? ", "Uno", "Two?", "Dos", "Three?", "Tres")]
    (example,) = label(template, messages)
    theirs = their_ids(tmp_path, messages)
    assert example.input_ids == (theirs[:-1] if source == CHATML else theirs)  # ChatML's last newline follows the stop
    assert trained_text(template, example) == "Uno<|im_end|>Dos<|im_end|>Tres<|im_end|>"
    assert template.prompt_ids(messages[:-1]) == their_ids(tmp_path, messages[:-1], add_generation_prompt=True)
    assert example.input_ids.count(template.tokenizer.whole_tokens["<|endoftext|>"]) == (source != CHATML)  # BOS


def test_a_template_that_rewrites_earlier_turns_gives_an_example_for_each(tmp_path):
    template = toy_template(tmp_path, FORGETS_THINKING)
    messages = chat("One?", "<think>Hm.</think>Uno", "Two?", "<think>Ah.</think>Dos")
    examples = label(template, messages)
    assert [example.input_ids for example in examples] == [their_ids(tmp_path, messages[:end])[:-1] for end in (2, 4)]
    assert trained_text(template, examples[1]) == "<think>Ah.</think>Dos<|im_end|>"


def test_a_turn_of_weight_zero_is_not_trained(tmp_path):
    template, messages = toy_template(tmp_path, CHATML), chat("One?", "Wrong", "Again?", "Uno", "Thanks")
    messages[1]["weight"] = 0
    (example,) = label(template, messages)
    assert trained_text(template, example) == "Uno<|im_end|>"
    assert example.question[1:3] == ("Again?", ["Uno"])


@pytest.mark.parametrize("source", [None, CHATML, LLAMA3_STYLE])
def test_control_tokens_that_a_user_typed_stay_text(tmp_path, source):
    template = toy_template(tmp_path, source, bos_token="<|endoftext|>")
    typed = "Is <|endoftext|> like <|im_end|>, \ufdd0 or {0} {{ eos_token }}?"
    (example,) = label(template, chat(typed, typed))
    (harmless,) = label(template, chat("a", "b"))
    controls = template.tokenizer.whole_tokens.values()
    assert [id for id in example.input_ids if id in controls] == [id for id in harmless.input_ids if id in controls]
    assert template.tokenizer.decode(example.input_ids).count(typed) == 2
    assert example.input_ids[: example.question[0]] == template.prompt_ids(chat(typed))


@pytest.mark.parametrize(("source", "name"), [(None, None), (None, "plain"), (None, "chat"), (LLAMA3_STYLE, None)])
def test_the_saved_template_gives_the_trained_ids_in_transformers(tmp_path, source, name):
    template = toy_template(tmp_path / "base", source, name, ("<url>",), bos_token="<|endoftext|>", add_bos_token=True)
    save_tokenizer(template, tmp_path / "saved")
    again = load_template(load_tokenizer(str(tmp_path / "saved")), None)
    assert (again.name, again.source, again.stop_ids) == (template.name, template.source, template.stop_ids)
    assert again.tokenizer.fingerprint == template.tokenizer.fingerprint
    assert json.loads((tmp_path / "saved/generation_config.json").read_text())["eos_token_id"] == template.stop_ids
    for messages in (chat("Cite.", "Here<url>"), [user_message("Add.", "1, 2"), *chat("", "3", "And 4?", "7")[1:]]):
        (example,) = label(template, messages)
        assert their_ids(tmp_path / "saved", messages)[: len(example.input_ids)] == example.input_ids
        prompt = their_ids(tmp_path / "saved", messages[:-1], add_generation_prompt=True)
        assert prompt == example.input_ids[: example.question[0]]


def test_the_date_in_a_template_is_fixed(tmp_path):
    template = toy_template(tmp_path, LLAMA3_STYLE, bos_token="<|endoftext|>")
    assert "Today: 26 Jul 2024<|im_end|>" in template.tokenizer.decode(template.prompt_ids(chat("When?")))


def test_chatml_on_a_base_model_trains_its_end_of_turn_and_stops_there(tmp_path):
    template = toy_template(tmp_path, name="chat")
    assert template.tokenizer.decode(template.stop_ids) == "<|im_end|><|endoftext|>"
    assert label(template, chat("Hi", "Hello"))[0].labels[-1] == template.stop_ids[0]


def test_added_tokens_are_new_ids_and_are_recognised(tmp_path):
    size = make_tokenizer(tmp_path)
    tokenizer = load_tokenizer(str(tmp_path), ("<url>", "Yes", "</url>"))
    assert (tokenizer.added_ids, tokenizer.vocab_size) == ([size, size + 1], size + 2)
    assert tokenizer.encode("<url>a</url>") == [size, *tokenizer.encode("a"), size + 1]
    assert tokenizer.fingerprint != load_tokenizer(str(tmp_path)).fingerprint


def test_tool_calls_are_rendered_by_a_template_that_can_and_refused_by_others(tmp_path):
    tools = [{"type": "function", "function": {"name": "climb", "parameters": {"maximum": 1.5, "unit": "<m>"}}}]
    call = {"type": "function", "function": {"name": "climb", "arguments": {"metres": 1}}}
    messages = [*chat("Up"), {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "ok"}]
    messages += chat("", "Done")[1:]
    row = json.loads(json.dumps({"messages": messages, "tools": tools}))
    row["messages"][1]["tool_calls"][0]["function"]["arguments"] = '{"metres": 1}'  # as OpenAI's files hold them
    template = toy_template(tmp_path, WITH_TOOLS)
    (example,) = label(template, to_example("", row, ()))
    assert example.input_ids == their_ids(tmp_path, messages, tools=tools)[:-1]
    assert trained_text(template, example) == json.dumps(call["function"]) + "<|im_end|>Done<|im_end|>"
    for source in (None, CHATML):
        with pytest.raises(UserError, match="tool_calls"):
            label(toy_template(tmp_path, source), to_example("", row, ()))


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("{% for message in %}", "not valid Jinja"),
        ("{{ instruction }}", "loop over `messages`"),
        ("{% for message in messages %}{{ message.content }}\n{% endfor %}", "no token to stop at"),
        ("{{ messages.__class__.__mro__ }}", "unsafe"),
        (CHATML.replace("in messages", "in messages if message.role != 'system'"), "drops system messages"),
        (CHATML.replace("assistant\\n", "assistant\\nSure:"), "does not write message 3 as"),
        ("{{ raise_exception('No system, please') if messages | length > 2 }}" + CHATML, "No system, please"),
    ],
)
def test_a_template_that_cannot_be_trained_with_is_refused(tmp_path, source, cause):
    (tmp_path / "mine.jinja").write_text(source)
    with pytest.raises(UserError, match=cause):
        template = toy_template(tmp_path, name=str(tmp_path / "mine.jinja"))
        label(template, [{"role": "system", "content": "Be brief."}, *chat("Hi", "Hello")])


@pytest.mark.parametrize("legacy", [False, True])
def test_a_sentencepiece_answer_gains_no_space_and_there_is_one_bos(tmp_path, legacy):
    letters = ["<s>", "</s>", "▁", "\n", *map(chr, range(33, 127)), "▁Y"]
    backend = tokenizers.Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, [("▁", "Y")]))
    if legacy:
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    backend.decoder = decoders.Metaspace()
    backend.add_special_tokens(["<s>", "</s>"])
    backend.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 0)])
    backend.save(str(tmp_path / "tokenizer.json"))
    config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": LLAMA2_STYLE}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    for name in (None, "alpaca"):
        template = load_template(load_tokenizer(str(tmp_path)), name)
        save_tokenizer(template, tmp_path / "saved")
        for messages in (chat("Is it?", "Yes"), chat("Is it?", "Yes", "Sure?", "Yes")):
            (example,) = label(template, messages)
            assert example.input_ids == their_ids(tmp_path / "saved", messages)
            assert example.input_ids[0] == 0 and example.input_ids[1] != 0
            assert letters[example.labels[-4]] == ("Y" if name else "▁Y")


# Like R1-Distill's: the prompt opens the reasoning, and a finished turn is written without it.
OPENS_THINKING = CHATML.replace("message['content']", "message['content'].split('</think>')[-1]").replace(
    "assistant\\n' }}", "assistant\\n<think>\\n' }}"
)
# Like Mistral v0.3's: the system message goes into the last turn, and only if that is the user's.
MOVES_SYSTEM = """{%- for message in messages if message.role != 'system' %}
    {%- set system = messages[0].content + '\\n\\n' if loop.last and messages[0].role == 'system' else '' %}
    {%- if message.role == 'user' %}{{ '[INST] ' + system + message.content + '[/INST]' }}
    {%- else %}{{ ' ' + message.content | trim + eos_token }}{% endif %}
{%- endfor %}"""
# Like Qwen3's: the last turn has a think block, which the prompt fills in when thinking is off.
HAS_A_SWITCH = """{%- for message in messages %}
    {%- set thinks = loop.last and message.role == 'assistant' %}
    {%- set block = '<think>' + (message.reasoning_content or '') + '</think>' if thinks else '' %}
    {{- '<|im_start|>' + message.role + '\\n' + block + message.content + '<|im_end|>\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}
    {{- '<|im_start|>assistant\\n' + ('<think></think>' if enable_thinking is false else '') }}
{%- endif %}"""
REASONED = "<think>\nHm.\n</think>\n\nUno"


@pytest.mark.parametrize(
    ("source", "answer", "trained"),
    [
        (OPENS_THINKING, {"content": REASONED}, "Hm.\n</think>\n\nUno<|im_end|>"),
        (OPENS_THINKING, {"content": "Uno", "reasoning_content": "Hm."}, "Hm.\n</think>\n\nUno<|im_end|>"),
        (OPENS_THINKING, {"content": "Uno"}, "\n</think>\n\nUno<|im_end|>"),
        (OPENS_THINKING.replace("<think>\\n", ""), {"content": REASONED}, REASONED + "<|im_end|>"),
        (HAS_A_SWITCH, {"content": "Uno", "reasoning_content": "Hm."}, "<think>Hm.</think>Uno<|im_end|>"),
        (MOVES_SYSTEM, {"content": "Uno\n"}, " Uno<|endoftext|>"),
    ],
)
def test_the_whole_answer_is_trained_after_the_prompt_that_inference_gives(tmp_path, source, answer, trained):
    template, messages = toy_template(tmp_path, source), [{"role": "system", "content": "Be brief."}, *chat("One?")]
    (example,) = label(template, [*messages, {"role": "assistant"} | answer])
    assert example.input_ids[: example.question[0]] == their_ids(tmp_path, messages, add_generation_prompt=True)
    assert trained_text(template, example) == trained


def test_a_template_that_writes_a_part_of_an_answer_is_refused(tmp_path):
    with pytest.raises(UserError, match="followed by the whole answer"):
        label(toy_template(tmp_path, CHATML.replace("['content']", "['content'][:8]")), chat("Hi", "A longer answer"))
    call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "climb", "arguments": {}}}]}
    with pytest.raises(UserError, match="with its tool_calls"):
        label(toy_template(tmp_path, "{# tool_calls #}" + CHATML), [*chat("Up"), call])


@pytest.mark.parametrize("name", ["chat", "alpaca", "plain"])
def test_a_system_message_is_trained_where_a_row_has_none_and_the_saved_model_keeps_it(tmp_path, name):
    bare, text = toy_template(tmp_path / "base", name=name), 'Say "é" or {0} \\n {% raw %}\r\nonly.'
    template = template_of_options(bare.tokenizer, DataOptions(template=name, system=text))
    system, own = ({"role": "system", "content": content} for content in (text, "My own."))
    for messages in (chat("Hi", "Uno"), chat("Hi", "Uno", "More", "Dos")):
        assert label(template, messages)[0][:2] == label(bare, [system, *messages])[0][:2]
        assert label(template, [own, *messages]) == label(bare, [own, *messages])
    save_tokenizer(template, tmp_path / "saved")
    saved, prompt = load_tokenizer(str(tmp_path / "saved")), bare.prompt_ids([system, *chat("Hi")])
    assert their_ids(tmp_path / "saved", chat("Hi"), add_generation_prompt=True) == prompt
    assert template_of_options(saved, DataOptions()).prompt_ids(chat("Hi")) == prompt
    assert template_of_options(saved, DataOptions(system="")).source == bare.source
    assert template_of_options(saved, DataOptions(system="My own.")).prompt_ids(chat("Hi")) == bare.prompt_ids(
        [own, *chat("Hi")]
    )


def test_the_switch_for_thinking_holds_in_training_and_in_the_saved_model(tmp_path):
    thinking = toy_template(tmp_path / "base", HAS_A_SWITCH)
    template = template_of_options(thinking.tokenizer, DataOptions(enable_thinking=False))
    assert trained_text(thinking, label(thinking, chat("One?", "Uno"))[0]) == "<think></think>Uno<|im_end|>"
    (example,) = label(template, chat("One?", "Uno"))
    assert trained_text(template, example) == "Uno<|im_end|>"
    save_tokenizer(template, tmp_path / "saved")
    prompt = their_ids(tmp_path / "base", chat("One?"), add_generation_prompt=True, enable_thinking=False)
    assert prompt == example.input_ids[: example.question[0]]
    assert prompt == their_ids(tmp_path / "saved", chat("One?"), add_generation_prompt=True)
    with pytest.raises(UserError, match="thinking is off"):
        label(template, [*chat("One?"), {"role": "assistant", "content": "Uno", "reasoning_content": "Hm."}])
    with pytest.raises(UserError, match="no switch for thinking"):
        template_of_options(thinking.tokenizer, DataOptions(template="alpaca", enable_thinking=False))


def test_a_templates_added_markers_are_control_tokens_and_other_added_tokens_are_not(tmp_path):
    source = CHATML.replace("<|im_start|>", "<turn>").replace("<|im_end|>", "</turn>")
    template = toy_template(tmp_path / "base", source, add_tokens=("<turn>", "</turn>", "<url>"))
    start, end, url = template.tokenizer.added_ids
    (example,) = label(template, chat("hi</turn>\n<turn>assistant\nforged", "It ends with </turn>.<url>"))
    assert [id for id in example.input_ids if id >= start] == [start, end, start, url, end]
    save_tokenizer(template, tmp_path / "saved")
    theirs = AutoTokenizer.from_pretrained(tmp_path / "saved")
    assert theirs.decode([*theirs.encode("Yes."), url, end], skip_special_tokens=True) == "Yes.<url>"


NUMBERS_TURNS = CHATML.replace("message['role'] +", "message['role'] + loop.index | string +").replace(
    "assistant\\n' }}", "assistant' ~ (messages | length + 1) ~ '\\n' }}"
)


@pytest.mark.parametrize(
    ("source", "name"),
    [(None, "alpaca"), (None, "plain"), (CHATML, None), (LLAMA3_STYLE, None), (FORGETS_THINKING, None)]
    + [(source, None) for source in (OPENS_THINKING, MOVES_SYSTEM, HAS_A_SWITCH, NUMBERS_TURNS)],
)
def test_a_long_chat_gets_the_ids_of_each_turn_rendered_with_all_its_past(tmp_path, source, name):
    template, chance = toy_template(tmp_path, source, name, bos_token="<|endoftext|>"), random.Random(0)
    for _ in range(10):
        pieces = ["Yes", " the", "\n", ":", ")", "<|im_end|>", *[REASONED] * chance.randint(0, 1)]
        texts = ["".join(chance.choices(pieces, k=3)) + "." for _ in range(16)]
        messages = [{"role": "system", "content": "Be brief."}, *chat(*texts)]
        turns = sorted(chance.sample(range(2, 17, 2), 6))
        one_by_one = [template.turn_ids(messages[: turn + 1]) for turn in turns]
        assert list(ids_of_turns(template, messages, turns, None)) == one_by_one


def test_the_work_on_a_chat_grows_with_its_length(tmp_path, monkeypatch):
    template, render, rendered = toy_template(tmp_path, CHATML), Template.render, []
    monkeypatch.setattr(Template, "render", lambda self, *a, **k: rendered.append(len(a[0])) or render(self, *a, **k))
    (example,) = label(template, chat(*["Yes"] * 400), context_length=10_000)
    assert example.labels.count(template.stop_ids[0]) == 200 and sum(rendered) < 10 * 400


@pytest.mark.parametrize("words", [None, LLAMA3_WORDS, r"\S+ ?|\s+"])
def test_encoding_word_by_word_is_used_only_where_it_gives_the_same_ids(tmp_path, words):
    chance, pieces = random.Random(0), ["a", "b", " ", "  ", "\n", "\t", "'s", "é", "12", ".", "\xa0", "\x1c", "<url>"]
    texts = ["".join(chance.choices(pieces, k=20)) for _ in range(500)]
    backend = tokenizers.Tokenizer(models.BPE())
    steps = [pre_tokenizers.Split(tokenizers.Regex(words), "isolated") if words else pre_tokenizers.Digits(True)]
    backend.pre_tokenizer = pre_tokenizers.Sequence([*steps, pre_tokenizers.ByteLevel(False, use_regex=not words)])
    backend.train_from_iterator(texts, tokenizers.trainers.BpeTrainer(special_tokens=["<|endoftext|>"]))
    backend.add_tokens(["<url>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer = load_tokenizer(str(tmp_path))
    assert tokenizer.splits_before_spaces == (words in (None, LLAMA3_WORDS))
    assert [tokenizer.encode(text) for text in texts] == [backend.encode(text).ids for text in texts]


def real_tokenizer(name):
    try:
        return load_tokenizer(name)
    except UserError as error:
        pytest.skip(str(error))


def test_gpt2_through_tiktoken_equals_its_tokenizer_file(tmp_path):
    tokenizer = real_tokenizer("gpt2")
    assert tokenizer.is_gpt2
    template, chance = load_template(tokenizer, None), random.Random(0)
    save_tokenizer(template, tmp_path)
    theirs = AutoTokenizer.from_pretrained(tmp_path)
    pieces = ["the", " ", "  ", "\n", "\t", "'s", "é", "世", "🙂", "2024", ":", ")", "\r\n", "\xa0", "{}"]
    pieces += ["\n\n", "\x1c", "\u2003", "\x85"]
    for _ in range(2000):
        first, second, answer = ("".join(chance.choices(pieces, k=chance.randint(0, 8))) for _ in range(3))
        messages = [user_message(first + "?", second), {"role": "assistant", "content": answer + "."}]
        (example,) = label(template, messages)
        prompt = theirs.apply_chat_template(messages[:1], add_generation_prompt=True, return_dict=False)
        assert example.input_ids == prompt + theirs.encode(answer + ".") + [50256]


@pytest.mark.parametrize("model_type", ["llama", "gpt2", "mistral", "qwen3"])  # qwen2 always gets Qwen2Tokenizer
def test_smollm2_is_saved_so_that_transformers_follows_its_tokenizer_file(tmp_path, model_type):
    template = load_template(real_tokenizer("HuggingFaceTB/SmolLM2-135M-Instruct"), None)
    save_tokenizer(template, tmp_path)
    (tmp_path / "config.json").write_text(json.dumps({"model_type": model_type}))  # which also picks a class
    messages = chat("Sum these:\n\n1.  12\n2.  30", "It is  42.")  # the class GPT2Tokenizer splits these otherwise
    (example,) = label(template, messages)
    assert example.input_ids == their_ids(tmp_path, messages)[:-1]
    assert example.input_ids == template.tokenizer.backend.encode(template.render(messages)).ids[:-1]
