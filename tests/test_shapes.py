"""What is trained is what the file says: each file in cases/, and random conversations in every shape and container."""

import bz2
import csv
import gzip
import json
import lzma
import random
import zipfile
from pathlib import Path

import numpy as np
import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from toy_tokenizer import CHATML, WITH_TOOLS, make_tokenizer

from config import DataOptions
from corpus.examples import read_examples
from corpus.labels import Labeller
from corpus.open import open_datasets
from corpus.report import first_example
from pretrained.template import load_template
from pretrained.tokenizer import load_tokenizer
from util import UserError, say

CASES = Path(__file__).parent / "cases"
END = "<|im_end|>"


def opened(dataset, source=CHATML, **options):
    """`dataset` is a path, a name in cases/, or a list of rows."""
    if isinstance(dataset, list):
        Path("rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in dataset))
        dataset = "rows.jsonl"
    make_tokenizer(Path("toy"), source)
    path = dataset if Path(dataset).exists() else CASES / dataset
    return open_datasets(DataOptions(dataset=(str(path),), **{"val_size": 0} | options), load_tokenizer("toy"), 1024)


def texts(data):
    """Each example with its trained tokens in [ ], and ChatML's markers cut down to `role: `."""
    results, decode = [], data.template.tokenizer.decode
    for index in range(len(data.train)):
        pairs = zip(*data.train[index], strict=True)
        text = "".join(decode([id]) if label == -100 else f"\0{decode([id])}\1" for id, label in pairs)
        text = text.replace("\1\0", "").replace("\0", "[").replace("\1", "]").replace(END, "")
        for role in ("system", "user", "assistant", "tool"):
            text = text.replace(f"<|im_start|>{role}\n", f"{role}: ")
        results.append(text)
    return results


SAIL = "user: Name a sail.\nassistant: [The jib.]"
PIER = "user: When does the pier shut?\n\nThe pier shuts at dusk.\nassistant: [at dusk]"
JARS = "user: Three crates of four jars: how many jars?\nassistant: [<think>\nThree fours make twelve.\n</think>\n\n12]"
# For each file: its last example, and what the console must say.
EXPECTED = {
    "history_late.jsonl": (
        "user: Name a hitch.\nassistant: [The clove hitch.]\nuser: And who uses it?\nassistant: [Sailors do.]",
        "kept 2",
    ),
    "preference_chat.jsonl": ("user: Name a mast.\nassistant: [The mizzen.]", "rejected: 2"),
    "preference_flat.jsonl": ("user: Name a mast.\nassistant: [The mizzen.]", "rejected: 1"),
    "kto.jsonl": ("user: Is the pier open?\nassistant: [Yes, until dusk.]", "left out 1 (label false: 1)"),
    "loss_flag.jsonl": (
        "user: Three and three?\nassistant: Seven.\nuser: Try again.\nassistant: [Six.]",
        "2 rows have an assistant's turn that is masked",
    ),
    "reasoning_field.jsonl": (JARS, "1 rows have reasoning"),
    "think_inline.jsonl": (JARS, "kept 1"),
    "provenance.jsonl": ("user: Question 2\nassistant: [Yes.]", "source: 3"),
    "list_answer.jsonl": ("user: broken, cancel it\nassistant: [damaged_item]", "2 rows list several answers"),
    "object_answer.jsonl": ('user: cancel #2\nassistant: [{"intent": "cancel_order", "order_id": "2"}]', "kept 2"),
    "prompts_with_id.jsonl": ("user: my order is #4242\nassistant: [ok]", "1 rows have turns after their last"),
    "trl_conversational.jsonl": (SAIL, "kept 1"),
    "parts_value.jsonl": (SAIL, "kept 1"),
    "pairs_in_turn.jsonl": (SAIL, "kept 1"),
    "instances.jsonl": (SAIL, "kept 1"),
    "query_response.jsonl": (SAIL, "kept 1"),
    "plural_headers.csv": (SAIL, "Id: 1"),
    "bedrock.jsonl": ("system: Answer briefly.\n" + SAIL, "schemaVersion: 1"),
    "gemini.jsonl": ("system: Answer briefly.\n" + SAIL, "kept 1"),
    "squad_flat.jsonl": (PIER, "title: 1"),
    "squad_nested.json": (PIER, "title: 1"),
    "problem_solution.jsonl": ("user: Three crates of four jars?\nassistant: [3 x 4 = 12.]", "kept 1"),
    "text_label.csv": ("user: The ferry was late.\nassistant: [complaint]", "take their answer from label"),
    "prose.txt": ('[The pier opens at dawn.\n\nThe keeper calls it a long, "wet" walk.\n<|endoftext|>]', "kept 1"),
}


@pytest.mark.parametrize("name", EXPECTED)
def test_a_case_trains_what_its_file_says_and_reports_the_rest(name, capsys):
    example, said = EXPECTED[name]
    assert texts(opened(name))[-1] == example
    assert said in capsys.readouterr().err


def test_a_solution_is_trained_and_its_answer_is_scored():
    assert opened("problem_solution.jsonl").train.question(0).answers == ["12"]


@pytest.mark.parametrize("name", ["qa.zip", "qa.jsonl.zst", "saved_to_disk", "saved_to_disk/data-00000-of-00001.arrow"])
def test_a_container_holds_the_rows_of_its_plain_twin(name):
    assert opened(name).train.fingerprint == opened("qa.jsonl").train.fingerprint


def test_parquet_invents_no_null_in_a_tool_call():
    twin = opened("tools_twin.jsonl", WITH_TOOLS)
    assert opened("tools_nulls.parquet", WITH_TOOLS).train.fingerprint == twin.train.fingerprint
    assert texts(twin)[0].endswith('[{"name": "tide", "arguments": {"port": "Eastby"}}]')


def test_sharegpts_calls_and_observations_are_tool_turns():
    (text,) = texts(opened("sharegpt_tools.jsonl", WITH_TOOLS))
    assert '[{"type": "function", "function": {"name": "tide"' in text
    assert text.endswith('"arguments": {"port": "Eastby"}}]\ntool: {"time":"14:05"}\nassistant: [At 14:05.]')


def test_completions_keep_a_chat_models_template():
    data = opened("bare_completion.jsonl")
    assert texts(data)[0] == "user: Where is the lantern kept?\nassistant: [On shelf 0.]"
    assert data.template.source == CHATML and "in the template chat" in first_example(data.train, data.template)
    for stop in ("<|endoftext|>", END, END + "\n"):
        assert texts(opened([{"prompt": "Name a sail.", "completion": "The jib." + stop}])) == [SAIL]


@pytest.mark.parametrize("bos_typed", [0, 1, 2])
def test_formatted_rows_get_tokens_for_markers_and_one_bos_and_stop(bos_typed):
    expected = opened("query_response.jsonl").train[0]
    document, completion = (opened(f"preformatted_{kind}.jsonl").train[0] for kind in ("text", "completion"))
    assert document[0].tolist() == document[1].tolist() == completion[0].tolist() == expected[0].tolist()
    assert completion[1].tolist() == expected[1].tolist()
    make_tokenizer(Path("llama"), bos_token="<|im_start|>", add_bos_token=True)
    tokenizer = load_tokenizer("llama")
    Path("a.jsonl").write_text(json.dumps({"text": "<|im_start|>" * bos_typed + f"a{END}b<|endoftext|>\n"}))
    ids = open_datasets(DataOptions(dataset=("a.jsonl",)), tokenizer, 1024).train[0][0]
    assert ids.tolist() == tokenizer.backend.encode(f"<|im_start|>a{END}b<|endoftext|>").ids


def test_a_document_that_ends_with_the_stop_token_has_it_once():
    data = opened("text_eos.jsonl", source=None)
    assert data.train[0][0].tolist() == data.template.tokenizer.encode("Q: Name a sail.\nA: The jib.") + [
        data.template.stop_ids[0]
    ]


def test_the_example_shown_tells_tokens_from_text_and_spells_out_escape_codes(capsys):
    data = opened([{"instruction": f"\x1b[2Jhi{END}", "output": "ok"}])
    say(first_example(data.train, data.template))
    said = capsys.readouterr().err
    assert f"\\x1b[2Jhi\\{END}{END}\n<|im_start|>assistant\n[[ok{END}]]" in said
    assert "1 rows spell a control token" in said and "\x1b" not in said


def test_a_field_is_counted_in_whichever_row_it_first_appears(capsys):
    turns = [{"role": "user", "content": "Q", "mood": "calm"}, {"role": "assistant", "content": "A"}]
    opened([{"question": "Q", "answer": "A", "hint": ""}] * 3 + [{"messages": turns, "hint": "late"}])
    assert "hint: 1, a message's mood: 1" in capsys.readouterr().err


@pytest.mark.parametrize("text", ['{"role": "developer", "name": "A"}', '[{"role": "user", "content": "Hi"}]'])
def test_json_that_is_meant_as_an_answer_stays_text(text):
    prompt = '{"role": "user", "age": 30}'
    assert texts(opened([{"prompt": prompt, "completion": text}])) == [f"user: {prompt}\nassistant: [{text}]"]


def test_a_row_that_is_an_example_is_not_unnested(capsys):
    row = {"problem": "Name a sail.", "solution": "The jib.", "examples": [{"input": "1", "output": "2"}] * 2}
    assert texts(opened([row])) == [SAIL] and "examples: 1" in capsys.readouterr().err


def test_columns_joins_and_takes_positions():
    joined = opened("two_columns.csv", columns=("instruction=subject+body",))
    assert texts(joined)[0] == "user: Cancel\n\ncancel #1\nassistant: [cancel_order]"
    numbered = opened("no_header.xlsx", columns=("instruction=1", "output=2"))
    assert texts(numbered) == [SAIL, "user: Name a mast.\nassistant: [The mizzen.]"]


@pytest.mark.parametrize("column", ["category", "intent", "sentiment"])
def test_a_class_is_the_answer_only_of_rows_that_have_no_other(column):
    assert texts(opened([{"text": "Name a sail.", column: "The jib."}])) == [SAIL]
    rows = [{"instruction": "Name a sail.", "response": "The jib.", column: "boats"}]
    assert texts(opened(rows)) == [SAIL]
    with pytest.raises(UserError, match="1 rows lack the answer"):
        opened([*rows, {"instruction": "Name a mast.", column: "boats"}])


ASK, REPLY = {"role": "user", "content": "Name a sail."}, {"role": "assistant", "content": "The jib."}
BRIEF = {"role": "system", "content": "Be brief."}
BRIEF_SAIL = "system: Be brief.\n" + SAIL
WHICH = "user: Is 2 or 1 odd?\n\nA. 2\nB. 1\nassistant: [B]"


@pytest.mark.parametrize(
    ("row", "text"),
    [
        ({"input": [BRIEF, ASK], "output": "The jib."}, BRIEF_SAIL),
        ({"input": json.dumps([BRIEF, ASK]), "ideal": "The jib."}, BRIEF_SAIL),
        ({"prompt": [BRIEF, ASK], "chosen": [ASK, REPLY]}, BRIEF_SAIL),
        ({"System Prompt": "Be brief.", "User Input": "Name a sail.", "Expected Output": "The jib."}, BRIEF_SAIL),
        ({"prompt": "Name a sail.", "response": [REPLY]}, SAIL),
        ({"input": {"messages": [ASK]}, "preferred_output": [REPLY], "non_preferred_output": []}, SAIL),
        ({"chosen": "\n\nHuman: Name a sail.\n\nAssistant: The jib.", "rejected": ""}, SAIL),
        ({"messages": [ASK, REPLY], "instruction": "Name a sail.", "response": "The jib."}, SAIL),
        ({"messages": [ASK, REPLY], "problem": "Name a sail.", "solution": "Jibs are.", "answer": "a jib"}, SAIL),
        ({"messages": [ASK, REPLY], "images": "[]"}, SAIL),
        ([ASK, REPLY], SAIL),
        ({"question": "Q", "context": ["One.", "Two."], "answer": "A"}, "user: Q\n\nOne.\n\nTwo.\nassistant: [A]"),
        ({"question": "When does the pier shut?", "passage": "The pier shuts at dusk.", "answer": "at dusk"}, PIER),
        ({"question": "Is 2 or 1 odd?", "choices": ["2", "1"], "answer": 1}, WHICH),
        ({"question": "Is 2 or 1 odd?", "options": {"A": 2, "B": 1}, "answer": "B"}, WHICH),
        ({"question": "Is 2 or 1 odd?", "choices": {"text": ["2", "1"], "label": ["A", "B"]}, "answerKey": "B"}, WHICH),
        ({"question": "Is 2 or 1 odd?\n\nA. 2\nB. 1", "choices": ["2", "1"], "answer": "B"}, WHICH),
        ({"question": "Is 2 or 1 odd?", "choices": ["2", "1"], "answer": "1"}, WHICH.replace("[B]", "[1]")),
    ],
)
def test_the_layouts_of_well_known_sets_and_services(row, text):
    assert texts(opened([row])) == [text] and texts(opened([row] * 2)) == [text] * 2


TIDE, PORT = {"name": "tide", "description": "High water."}, {"port": "Eastby"}
SCHEMA = {"type": "object"}
CALL = {"id": "1", "type": "function", "function": {"name": "tide", "arguments": json.dumps(PORT)}}
SERVICES = {
    "anthropic": (
        {"tools": [TIDE | {"input_schema": SCHEMA}]},
        [{"type": "thinking", "thinking": "Hm.", "signature": "x"}],
        [{"type": "tool_use", "id": "1", "name": "tide", "input": PORT}],
        [{"type": "tool_result", "tool_use_id": "1", "content": '{"at": 14}'}],
        [{"type": "text", "text": "The jib.", "cache_control": {"type": "ephemeral"}}],
    ),
    "bedrock": (
        {"toolConfig": {"tools": [{"toolSpec": TIDE | {"inputSchema": {"json": SCHEMA}}}]}},
        [{"reasoningContent": {"reasoningText": {"text": "Hm.", "signature": "x"}}}],
        [{"toolUse": {"toolUseId": "1", "name": "tide", "input": PORT}}],
        [{"toolResult": {"toolUseId": "1", "content": [{"json": {"at": 14}}]}}],
        [{"text": "The jib."}],
    ),
    "gemini": (
        {"tools": [{"functionDeclarations": [TIDE | {"parameters": SCHEMA}]}]},
        [{"text": "Hm.", "thought": True}],
        [{"functionCall": {"name": "tide", "args": PORT}}],
        [{"functionResponse": {"name": "tide", "response": {"at": 14}}}],
        [{"text": "The jib."}],
    ),
}


@pytest.mark.parametrize("service", SERVICES)
def test_a_services_tools_and_reasoning_give_the_tokens_of_openais(service):
    tools, reasoning, call, result, answer = SERVICES[service]
    key = "parts" if service == "gemini" else "content"
    turns = [("assistant", reasoning + call), ("user", result), ("assistant", answer)]
    theirs = opened([tools | {"messages": [ASK, *({"role": role, key: parts} for role, parts in turns)]}], WITH_TOOLS)
    calling = {"role": "assistant", "reasoning_content": "Hm.", "tool_calls": [CALL]}
    twin = {
        "tools": [{"type": "function", "function": TIDE | {"parameters": SCHEMA}}],
        "messages": [ASK, calling, {"role": "tool", "content": '{"at": 14}'}, REPLY],
    }
    assert texts(theirs) == texts(opened([twin], WITH_TOOLS))


def test_json_that_holds_its_rows_by_column_by_id_or_under_any_key():
    import pandas

    rows = [{"question": f"Q{number}", "answer": f"A{number}"} for number in range(3)]
    table = pandas.DataFrame(rows)
    contents = [table.to_json(orient=orient) for orient in ("columns", "index", "split", "table")]
    contents += map(json.dumps, [table.to_dict("list"), {"questions": rows}, {"name": "quiz", "train": rows}])
    for content in contents:
        Path("a.json").write_text(content)
        assert texts(opened("a.json")) == [f"user: Q{number}\nassistant: [A{number}]" for number in range(3)], content


def test_cells_that_numpy_printed_are_read_as_their_lists():
    """As pandas and `datasets` write a parquet file's lists to CSV."""
    tricky = "It's {a} 'b' array(c, dtype=d)"
    spans = {"text": np.array([tricky, "B"], dtype=object), "answer_start": np.array([1, 5], dtype=np.int32)}
    for cells, answers in (
        ({"prompt": "Name a sail.", "chosen": np.array([ASK, REPLY | {"content": tricky}])}, [tricky]),
        ({"question": "Q", "answers": spans}, [tricky, "B"]),
        ({"question": "Q", "answers": spans["text"]}, [tricky, "B"]),
    ):
        with open("a.csv", "w", newline="") as file:
            csv.writer(file).writerows([cells, cells.values()])
        assert next(read_examples("a.csv", DataOptions())).answers == answers


def test_a_verdict_that_is_a_number_counts_where_it_cannot_be_a_class(capsys):
    rows = [
        {"prompt": "Name a sail.", "completion": answer, "label": int(answer == "The jib.")}
        for answer in ("No.", "The jib.")
    ]
    assert len(opened(rows).train) == 2 and "--columns kto_tag=label" in capsys.readouterr().err
    assert texts(opened(rows, columns=("kto_tag=label",))) == [SAIL]


def test_a_quote_around_two_rows_is_refused_unless_the_file_quotes_other_values_of_several_lines():
    Path("a.csv").write_text(text := 'question,answer\nQuote it,"It was\nHow tall?,6 ft 2"\nLast,z\n')
    with pytest.raises(UserError, match="line 2: a quote opens here and closes on line 3"):
        opened("a.csv")
    Path("a.csv").write_text(text + 'Poem?,"Roses\nare red"\n')
    assert next(read_examples("a.csv", DataOptions())).answers == ["It was\nHow tall?,6 ft 2"]


def test_a_tsv_that_quotes_nothing_keeps_its_quotes():
    Path("a.tsv").write_text('question\tanswer\nSay it\t"Hi"\n"Hi" means?\tHello\n')
    assert texts(opened("a.tsv")) == ['user: Say it\nassistant: ["Hi"]', 'user: "Hi" means?\nassistant: [Hello]']


def chat_row(**fields):
    return [{"messages": [{"role": "user", "content": "Q"}, {"role": "assistant", "content": "A"} | fields]}]


@pytest.mark.parametrize(
    ("dataset", "cause"),
    [
        ("stray_quote.tsv", "line 7: a quote opens here and closes on line 58"),
        ("no_header.xlsx", "no header row, instruction=1,output=2"),
        ("lfs_pointer.json", "Git LFS pointer"),
        (chat_row(loss_weight=0.5), "weight must be 0 or 1"),
        (chat_row(train_detail=[{"begin_offset": 0}]), "a part of a message"),
        (chat_row(content=[{"type": "image", "value": "a.png"}]), "content must be text"),
        ([{"question": "Q", "answer": "A", "history": ["Hi", "Hello"]}], "history must hold messages"),
        ([{"question": ["Q1", "Q2"], "answer": "A"}], "question must be text"),
        ([{"instruction": "Q", "input": [BRIEF, ASK], "output": "A"}], "input must be text"),
        ([{"messages": [ASK, REPLY], "question": "Q", "answer": "Another"}], "could hold the answer"),
        ([{"question": "Q", "choices": ["a", "b"], "answer": 2}], "count from 0"),
        ([{"question": "Q", "choices": "['1', '0']", "answer": "1"}], "could be a choice or a position"),
        (chat_row(train=False), "no answer to train on"),
        (chat_row(masked=True), "no answer to train on"),
        ([{"question": "What is this?", "answer": "A jib.", "image": "a.png"}], "only text can be trained"),
    ],
)
def test_what_cannot_be_trained_as_written_is_refused(dataset, cause):
    with pytest.raises(UserError, match=cause):
        opened(dataset)


def test_instructions_after_completions_are_not_run_together_unasked():
    with pytest.raises(UserError, match="holds instructions too; give --template"):
        opened([{"prompt": "1+1=", "completion": "2"}, {"instruction": "Q", "output": "A"}], source=None)


@pytest.mark.parametrize("name", ["a.jsonl", "a.json", "a.txt", "a.md"])
def test_rows_in_a_markdown_fence_are_named_as_such(name):
    Path(name).write_text('Here are your rows:\n\n```json\n{"question": "Q", "answer": "A"}\n```\n')
    with pytest.raises(UserError, match="Markdown fence"):
        opened(name)


def test_markdown_and_quoted_lines_are_not_mistaken_for_rows():
    Path("notes.md").write_text(text := "[Home](index.md)\n\n```\nmake\n```\n")
    assert [example.document for example in read_examples("notes.md", DataOptions())] == [text]
    Path("a.tsv").write_text('question\tanswer\nCode?\t"def f():\n\treturn 1"\n')
    Path("a.csv").write_text('question,answer\nPoem?,"Roses\nred, red\nblue, too"\n')
    answers = [next(read_examples(name, DataOptions())).answers[0] for name in ("a.tsv", "a.csv")]
    assert answers == ["def f():\n\treturn 1", "Roses\nred, red\nblue, too"]


def messages(exchanges, role="role", content="content", speakers=("user", "assistant"), wrap=str):
    return [
        {role: speaker, content: wrap(text)} for pair in exchanges for speaker, text in zip(speakers, pair, strict=True)
    ]


def with_system(system, turns):
    return [{"role": "system", "content": system}] * bool(system) + turns


def parts(text):
    return [{"text": text[:1]}, {"text": text[1:]}]


def sharegpt(exchanges):
    return messages(exchanges, "from", "value", ("human", "gpt"))


# Each takes a system message, which may be empty, and a list of [prompt, answer].
CHAT_SHAPES = {
    "openai": lambda system, pairs: {"messages": with_system(system, messages(pairs))},
    "parts": lambda system, pairs: {
        "messages": messages(pairs, wrap=lambda text: [{"type": "text", "value": text}]),
        "system_prompt": system,
    },
    "sharegpt": lambda system, pairs: {"system": system, "conversations": sharegpt(pairs)},
    "nemo": lambda system, pairs: {
        "system": system,
        "mask": "User",
        "conversations": messages(pairs, "from", "value", ("User", "Assistant")),
    },
    "bedrock": lambda system, pairs: {"system": parts(system), "messages": messages(pairs, wrap=parts)},
    "gemini": lambda system, pairs: {
        "systemInstruction": {"parts": parts(system)},
        "contents": messages(pairs, "role", "parts", ("user", "model"), parts),
    },
    "exchanges": lambda system, pairs: {
        "system": system,
        "conversation": [{"human": prompt, "assistant": answer} for prompt, answer in pairs],
    },
    "history": lambda system, pairs: {
        "system": system,
        "history": pairs[:-1],
        "instruction": pairs[-1][0],
        "output": pairs[-1][1],
    },
    "preference": lambda system, pairs: {
        "system": system,
        "conversations": sharegpt(pairs)[:-1],
        "chosen": sharegpt(pairs)[-1],
        "rejected": {"from": "gpt", "value": "No."},
    },
    "whole preference": lambda system, pairs: {"chosen": with_system(system, messages(pairs)), "rejected": []},
    "kto": lambda system, pairs: {"messages": with_system(system, messages(pairs)), "label": True},
}
ONE_TURN_SHAPES = {
    f"{prompt} {answer}": lambda system, pairs, names=(prompt, answer): (
        dict(zip(names, pairs[0], strict=True)) | {"system": system}
    )
    for prompt, answer in map(
        str.split, ("Questions Answers", "query response", "input target", "text label", "problem solution")
    )
} | {
    "completion": lambda system, pairs: {"system": system, "prompt": pairs[0][0], "completion": pairs[0][1]},
    "trl": lambda system, pairs: {
        "prompt": with_system(system, messages(pairs)[:1]),
        "completion": messages(pairs)[1:],
    },
}


def as_cells(rows, write_nested=json.dumps):
    cells = [
        [write_nested(value) if isinstance(value, dict | list) else value for value in row.values()] for row in rows
    ]
    return [list(rows[0]), *cells]


def write_in_every_container(rows):
    """Yields the name of each file."""
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    files = {"a.jsonl": lines, "a.json": json.dumps(rows, indent=1).encode()}
    files |= {"wrapped.json": json.dumps({"data": rows}).encode(), "a.jsonl.zst": pa.compress(lines, "zstd", True)}
    files |= {
        f"a.jsonl.{suffix}": module.compress(lines) for suffix, module in (("gz", gzip), ("bz2", bz2), ("xz", lzma))
    }
    for name, content in files.items():
        Path(name).write_bytes(content)
    yield from files
    with zipfile.ZipFile("a.zip", "w") as archive:
        archive.writestr("inner/a.jsonl", lines)
    table = pa.Table.from_pylist(rows)
    pq.write_table(table, "a.parquet")
    for name, new_writer in (("a.arrow", pa.ipc.new_stream), ("a.feather", pa.ipc.new_file)):
        with new_writer(name, table.schema) as writer:
            writer.write_table(table)
    yield from ("a.zip", "a.parquet", "a.arrow", "a.feather")
    tables = {
        "a.csv": (",", as_cells(rows)),
        "a.tsv": ("\t", as_cells(rows)),
        "pandas.csv": (",", as_cells(rows, repr)),
    }
    for name, (separator, cells) in tables.items():
        with open(name, "w", newline="", encoding="utf-8") as file:
            csv.writer(file, delimiter=separator).writerows(cells)
    book = openpyxl.Workbook()
    for cells in as_cells(rows):
        book.active.append(cells)
    book.save("a.xlsx")
    yield from (*tables, "a.xlsx")


@pytest.mark.parametrize(("most_turns", "shapes"), [(6, CHAT_SHAPES), (1, CHAT_SHAPES | ONE_TURN_SHAPES)])
def test_random_conversations_give_the_same_tokens_in_every_shape_and_container(most_turns, shapes):
    chance = random.Random(most_turns)
    pieces = ["Yes", " the", " ", "\n", "\t", ",", ";", '"', "'", "\\", "é", "世", "🙂", "007", "{}", "[", END, "None"]

    def text():
        return "a" + "".join(chance.choices(pieces, k=chance.randint(0, 6))) + chance.choice(".?")

    conversations = [
        (chance.choice(["", text()]), [[text(), text()] for _ in range(chance.randint(1, most_turns))])
        for _ in range(8)
    ]
    make_tokenizer(Path("toy"), CHATML)
    tokenizer = load_tokenizer("toy")
    start, end = (tokenizer.whole_tokens[marker] for marker in ("<|im_start|>", END))
    expected = []
    for system, pairs in conversations:  # ChatML by hand
        ids, labels = [], []
        for message in with_system(system, messages(pairs)):
            role, content = message["role"], message["content"]
            context = tokenizer.encode("\n") * bool(ids) + [start]
            context += (
                tokenizer.encode(f"{role}\n") if role == "assistant" else [*tokenizer.encode(f"{role}\n{content}"), end]
            )
            answer = [*tokenizer.encode(content), end] if role == "assistant" else []
            ids, labels = ids + context + answer, labels + [-100] * len(context) + answer
        expected.append([ids, labels])
    labeller = Labeller(load_template(tokenizer, None), DataOptions(), 1024)
    for shape, write_row in shapes.items():
        for name in write_in_every_container([write_row(*conversation) for conversation in conversations]):
            labelled = [item for example in read_examples(name, DataOptions()) for item in labeller.label(example)]
            assert [[item.input_ids, item.labels] for item in labelled] == expected, (shape, name)
