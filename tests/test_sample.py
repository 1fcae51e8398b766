import io
import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from test_generate import PLAIN, load, save_model, their_answer
from tiny import write_rows
from toy_tokenizer import CHATML

import sample
from corpus.answered import unanswered
from corpus.examples import read_examples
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


def rows_of(printed):
    return [json.loads(line) for line in printed.out.split("\n")[:-1]]


def say_always(monkeypatch, tokens):
    """Puts a fixed answer in the model's place, and gives the list that collects its prompts."""
    prompts = []

    def stream(engine, batch, options):
        prompts.append(engine.template.tokenizer.decode(batch[0]))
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
    assert [(row["prompt"], row["answer"]) for row in rows_of(run(prompts=name))] == [
        (prompt, their_answer(peer, template, template.prompt_ids([user_message(prompt)])))
        for prompt in ("Hi", "What is <|endoftext|> in 日本?")
    ]


TURNS = [user_message("my order is 4242"), {"role": "assistant", "content": "ok"}, user_message("cancel it")]
SHAREGPT = [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "old"}]


@pytest.mark.parametrize(
    ("row", "columns", "renamed"),
    [
        ({"prompt": "Q", "system": "Be brief."}, (), {}),
        ({"question": "Q", "answer": "old"}, (), {"answer": "reference_answer"}),
        ({"instruction": "Sort", "input": "b a", "output": "old"}, (), {"output": "reference_output"}),
        ({"instruction": "Q", "system": "S", "history": [["earlier", "turn"]]}, (), {}),
        ({"input": "Q"}, (), {}),
        ({"text": "Q", "label": "billing"}, (), {}),
        ({"text": "Q", "label": False}, (), {"label": "reference_label"}),
        ({"problem": "Q", "solution": "old"}, (), {"solution": "reference_solution"}),
        ({"a": "Q", "b": "R", "c": "old"}, ("instruction=a+b", "output=c"), {"c": "reference_c"}),
        ({"messages": TURNS}, (), {}),
        ({"conversations": SHAREGPT}, (), {"conversations": None}),
    ],
)
def test_an_answered_row_keeps_its_fields_and_trains_as_it_was_asked(tmp_path, run, monkeypatch, row, columns, renamed):
    save_model(tmp_path, chat_template=CHATML)
    monkeypatch.setattr(sample, "generate", lambda *_: ["new"])
    write_rows("prompts.jsonl", [{"id": "007"} | row])
    (answered,) = rows_of(run(prompts="prompts.jsonl", columns=columns))
    kept = {renamed.get(name, name): value for name, value in row.items() if renamed.get(name, name)}
    assert answered.items() >= (kept | {"id": "007", "answer": "new"}).items()
    assert ("old" in json.dumps(answered)) == ("old" in json.dumps(row))
    write_rows("answers.jsonl", [answered])
    (asked,) = read_examples("prompts.jsonl", replace(PLAIN, columns=columns), need_answers=False)
    (trained,) = read_examples("answers.jsonl", PLAIN)
    assert trained.messages == [*unanswered(asked), {"role": "assistant", "content": "new"}] and not trained.unwanted


@pytest.mark.parametrize(("template", "spaces"), [("chat", [""]), ("plain", ["", " "])])
def test_every_choice_gets_its_probability(tmp_path, run, template, spaces):
    peer = save_model(tmp_path, chat_template=CHATML)
    written = load(tmp_path, replace(PLAIN, template=template)).template
    labels = ["Yes", "Yes please", *map(str, range(23))]  # more than one search holds
    Path("labels.txt").write_text("\n".join(labels))
    Path("prompts.txt").write_text("Hi\nWhat is the task?\n")

    def log_prob(prompt, answer):
        start, end = written.turn_ids([user_message(prompt), {"role": "assistant", "content": answer}])[:2]
        loss = peer(torch.tensor([start + end]), labels=torch.tensor([[-100] * len(start) + end])).loss
        return -loss.item() * len(end)

    rows = rows_of(run(prompts="prompts.txt", candidates="labels.txt", template=template))
    for row in rows:
        scores = torch.tensor([[log_prob(row["prompt"], space + label) for label in labels] for space in spaces])
        expected = dict(zip(labels, scores.double().logsumexp(0).softmax(0).tolist(), strict=True))
        assert row["probabilities"] == pytest.approx(expected, rel=1e-3)
        assert row["answer"] == max(expected, key=expected.get)
    (alone,) = rows_of(run(prompt="Hi", candidates="labels.txt", template=template))
    assert alone == rows[0] | {"probabilities": pytest.approx(rows[0]["probabilities"], rel=1e-3)}


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"typed": " \n"}, "the prompt is empty"),
        ({"prompt": "x" * 300}, "context of 256"),
        ({"prompt": "caf\udce9"}, "half a character"),
        ({"prompts": "a.txt", "chat": True}, "drop one"),
        ({"prompt": "a", "candidates": "absent.txt"}, "no file absent.txt"),
        ({"chat": True, "candidates": "a.txt"}, "no --chat"),
        ({"prompts": "absent.txt"}, "no file absent.txt"),
    ],
)
def test_mistakes(tmp_path, run, settings, message):
    save_model(tmp_path)
    with pytest.raises(UserError, match=message):
        run(**settings)
