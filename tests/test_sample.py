import io
import json
from dataclasses import replace

import pytest
from test_generate import PLAIN, load, save_model, their_answer
from toy_tokenizer import CHATML

import sample
from pretrained.template import user_message
from util import UserError

ALPACA_WITH_INPUT = (
    "Below is an instruction that describes a task, paired with an input that provides further context. Write a "
    "response that appropriately completes the request.\n\n### Instruction:\nSort\n\n### Input:\nb a\n\n### Response:\n"
)


@pytest.fixture
def run(tmp_path, capsys, monkeypatch):
    def run(typed="", **settings):
        monkeypatch.setattr("sys.stdin", io.StringIO(typed))
        sample.main(replace(PLAIN, init=str(tmp_path), **settings))
        return capsys.readouterr()

    return run


def say_always(monkeypatch, tokens):
    """Puts a fixed answer in the model's place, and gives the list that collects its prompts."""
    prompts = []

    def stream(engine, batch, options):
        prompts.append(template.tokenizer.decode(batch[0]))
        return ((0, token) for token in tokens)

    monkeypatch.setattr(sample, "stream", stream)
    return prompts


def test_stdout_is_the_answer_alone(tmp_path, run):
    peer, template = save_model(tmp_path), load(tmp_path).template
    expected = their_answer(peer, template, template.tokenizer.encode(ALPACA_WITH_INPUT)) + "\n"
    assert run(prompt="Sort", input="b a").out == expected
    assert run(typed="Sort\n", input="b a").out == expected


def test_streaming_prints_whole_characters_as_they_come(tmp_path, monkeypatch):
    save_model(tmp_path)
    engine = load(tmp_path)
    template = engine.template
    say_always(monkeypatch, template.tokenizer.encode("é日🙂x"))
    pieces = []
    monkeypatch.setattr("builtins.print", lambda text, **_: pieces.append(text))
    sample.print_answer(engine, [1], PLAIN)
    assert [piece for piece in pieces if piece] == ["é", "日", "🙂", "x"]


def test_chat_keeps_its_history_until_the_context_is_full(tmp_path, run, monkeypatch):
    save_model(tmp_path, context=48, chat_template=CHATML)
    prompts = say_always(monkeypatch, load(tmp_path).template.tokenizer.encode("Yes"))
    printed = run(typed=f"two\n\n{'long' * 20}\nsix\n", chat=True, prompt="one")
    one, two, six = (f"<|im_start|>user\n{text}<|im_end|>\n<|im_start|>assistant\n" for text in ("one", "two", "six"))
    assert prompts == [one, f"{one}Yes<|im_end|>\n{two}", f"{two}Yes<|im_end|>\n{six}"]
    assert printed.out == "Yes\n" * 3
    assert "leave room for an answer" in printed.err and "forgotten" in printed.err


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("prompts.txt", "Hi\n\nWhat is <|endoftext|> in 日本?\n"),
        ("prompts.csv", "question,answer\nHi,Hello\nWhat is <|endoftext|> in 日本?,\n"),
        ("prompts.jsonl", '{"prompt": "Hi"}\n{"prompt": "What is <|endoftext|> in 日本?"}\n'),
    ],
    ids=["txt", "csv", "jsonl"],
)
def test_a_file_of_prompts_becomes_json_lines_in_order(tmp_path, run, name, text):
    peer, template = save_model(tmp_path), load(tmp_path).template
    (tmp_path / name).write_text(text, encoding="utf-8")
    assert [json.loads(line) for line in run(prompts=str(tmp_path / name)).out.split("\n")[:-1]] == [
        {"prompt": prompt, "answer": their_answer(peer, template, template.prompt_ids([user_message(prompt)]))}
        for prompt in ("Hi", "What is <|endoftext|> in 日本?")
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"typed": " \n"}, "the prompt is empty"),
        ({"prompt": "x" * 300}, "context of 256"),
        ({"prompt": "caf\udce9"}, "half a character"),
        ({"prompts": "a.txt", "chat": True}, "drop one"),
        ({"prompts": "absent.txt"}, "no file absent.txt"),
    ],
)
def test_mistakes(tmp_path, run, settings, message):
    save_model(tmp_path)
    with pytest.raises(UserError, match=message):
        run(**settings)
