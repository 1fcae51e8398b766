"""Files as people save them, the shapes of their rows, and the names that stand for them."""

import csv
import datetime
import gzip
import io
import json
import shutil
from pathlib import Path

import openpyxl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from local_hub import local_hub
from toy_tokenizer import make_tokenizer

from config import Options
from corpus.examples import read_examples, rows_in
from corpus.open import open_for_scoring
from corpus.sources import find_source
from corpus.values import MAX_ROW_CHARACTERS
from inference.candidates import read_candidates
from pretrained.tokenizer import load_tokenizer
from util import UserError, say_once

HEADER = ["instruction", "input", "output"]
CELLS = [
    ["Translate to French.", "coffee, please", "Un café, s’il vous plaît — 3 €."],
    ["Which agent is Bond?", "", "007"],
    ["What is 3 + 4?", "", "7"],
    ["Sodium; its symbol in capitals?", "", "NA"],
    ["What does Python return by default?", "", "None"],
    ['Say "hi"\ttwice.', "", "hi\nhi"],
]
ROWS = [dict(zip(HEADER, cells, strict=True)) for cells in CELLS]
TYPED = [row | {"input": row["input"] or None, "output": 7 if row["output"] == "7" else row["output"]} for row in ROWS]
CHAT = [("user", "Q"), ("assistant", "A")]
TITLE = [["Questions, answers; and more"], []]


def table(rows=(HEADER, *CELLS), delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, lineterminator="\n").writerows(rows)
    return text.getvalue()


def lines(rows=ROWS):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def workbook(*sheets, number_format="General"):
    book, file = openpyxl.Workbook(), io.BytesIO()
    for rows in sheets:
        sheet = book.create_sheet()
        for row in rows:
            sheet.append(row)
        sheet["B2"].number_format = number_format
    book.save(file)
    return file.getvalue()


def parquet(rows=ROWS):
    file = io.BytesIO()
    pq.write_table(pa.Table.from_pylist(rows), file)
    return file.getvalue()


SHOUTED = [" Instruction", "INPUT ", "Output"]
TEXTS = {
    "commas.csv": table(),
    "semicolons.csv": table(delimiter=";"),
    "tabs.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
    "tabs.txt": table(delimiter="\t"),
    "title.csv": table([*TITLE, HEADER, *CELLS], ";"),
    "blank-rows.csv": table([[], HEADER, ["", "", ""], *CELLS[:2], [], *CELLS[2:], [" "]]),
    "headers.csv": table([SHOUTED, *CELLS]),
    "index.csv": table([["", *HEADER], *([number, *cells] for number, cells in enumerate(CELLS))]),
    "joined.csv": table([HEADER, *CELLS[:2], HEADER, *CELLS[2:]]),
    "spaced.csv": "\n".join(", ".join('"' + cell.replace('"', '""') + '"' for cell in row) for row in [HEADER, *CELLS]),
    "lines.jsonl": lines(),
    "lines.json": lines(),
    "blank-rows.jsonl": "\n" + lines().replace("\n", "\n\n"),
    "typed.jsonl": lines(TYPED),
    "headers.jsonl": lines([dict(zip(SHOUTED, cells, strict=True)) for cells in CELLS]),
    "array.json": json.dumps(TYPED, ensure_ascii=False),
    "indented.json": json.dumps(ROWS, ensure_ascii=False, indent=2),
}
FILES = {
    "plain.parquet": parquet(),
    "nulls.parquet": parquet([row | {"input": row["input"] or None, "text": "derived"} for row in ROWS]),
    "typed.xlsx": workbook([HEADER, *(list(row.values()) for row in TYPED)]),
    "crlf.xlsx": workbook([HEADER, *([cell.replace("\n", "_x000D_\n") for cell in cells] for cells in CELLS)]),
    "title.xlsx": workbook([["Notes"]], [*TITLE, SHOUTED, [], *CELLS]),
}
for name, text in TEXTS.items():
    FILES[name] = text.encode()
    FILES[f"{name}.gz"] = gzip.compress(text.encode("utf-8-sig"))
    for encoding in ("utf-8-sig", "cp1252", "utf-16"):
        FILES[f"{encoding}-crlf-{name}"] = text.replace("\n", "\r\n").encode(encoding)


def read(name, content, need_answers=True, columns=()):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    return list(read_examples(name, Options(columns=columns), need_answers))


def turns(example):
    return [(message["role"], message["content"]) for message in example.messages]


def test_every_way_of_saving_gives_the_same_tokens():
    make_tokenizer(Path("toy"))
    tokenizer, fingerprints = load_tokenizer("toy"), {}
    for name, content in FILES.items():
        examples = read(name, content)
        assert [example.answers for example in examples] == [[row["output"]] for row in ROWS], name
        fingerprints[name] = open_for_scoring(Options(dataset=(name,)), tokenizer, 1024)[0].fingerprint
    assert fingerprints == dict.fromkeys(FILES, fingerprints["plain.parquet"])


@pytest.mark.parametrize("answer", ["€39.90", "a\u200bb", "Ã© is a garbled é", "你好", "🙂"])
def test_utf8_is_never_taken_for_another_encoding(answer):
    assert read("a.csv", table([["question", "answer"], ["Well?", answer]]))[0].answers == [answer]


@pytest.mark.parametrize(
    ("encoding", "answer"),
    [
        ("cp1250", "Dziękuję, bardzo dobrze. Mieszkam w Łodzi i często jeżdżę pociągiem."),
        ("cp1250", "Bydlím v Brně a každý týden jezdím za přáteli do Třebíče."),
        ("cp1250", "Dvořák wrote it."),
        ("cp1250", "He lives in Łódź."),
        ("cp1251", "Спасибо, хорошо. Я живу в Казани."),
        ("cp1252", "Très bien, merci. J’habite à Genève près de la forêt."),
        ("cp1252", "Tromsø, naïve, ½ cup"),
        ("cp1253", "Είμαι καλά, ευχαριστώ. Μένω στην Αθήνα."),
        ("cp1254", "Teşekkür ederim, çok iyiyim. İstanbul'da yaşıyorum ve öğretmenim."),
        ("cp1255", "אני בסדר, תודה רבה. אני גר בחיפה."),
        ("cp1256", "أنا بخير، شكرا جزيلا. أسكن في القاهرة."),
        ("cp1257", "Ačiū, labai gerai. Aš gyvenu Šiauliuose ir mėgstu žiemą."),
        ("cp874", "สบายดี ขอบคุณมาก ฉันอาศัยอยู่ที่กรุงเทพ"),
        ("cp950", "我很好，謝謝。我住在臺北，喜歡讀書。"),
        ("cp936", "我很好，谢谢。我住在北京，喜欢读书。"),
        ("cp932", "元気です、ありがとう。京都に住んでいます。"),
        ("cp949", "잘 지내요, 고맙습니다. 저는 부산에 살고 있어요."),
    ],
)
@pytest.mark.parametrize("english_rows", [0, 40])
def test_excels_code_pages_are_read_and_named(encoding, answer, english_rows, capsys):
    say_once.cache_clear()
    rows = [["question", "answer"], ["Well?", answer], *[["Where is my order?", "It is on its way."]] * english_rows]
    assert read("a.csv", table(rows).encode(encoding))[0].answers == [answer]
    assert "a.csv is not Unicode, and is read as" in capsys.readouterr().err


@pytest.mark.parametrize("word", ["Tromsø", "naïve", "½ cup", "voilà", "£5", "it’s", "5 cm³", "São Paulo, Málaga"])
def test_a_short_list_with_one_accent_is_western(word):
    Path("list.txt").write_bytes(f"London\nParis\n{word}\nBerlin\n".encode("cp1252"))
    assert read_candidates("list.txt") == ["London", "Paris", word, "Berlin"]


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        ({"instruction": "Q", "input": "C", "output": "A", "text": "derived"}, "Q\n\nC"),
        ({"instruction": "Q", "context": "C", "response": "A", "category": "any"}, "Q\n\nC"),
        ({"question": "Q", "answer": "A"}, "Q"),
        ({"input": "Q", "target": "A"}, "Q"),
        ({"input": "Q", "output": "A"}, "Q"),
        ({"prompt": "Q", "response": "A"}, "Q"),
        ({"prompt": "Q", "completion": "A<|endoftext|>"}, "Q"),
        ({"messages": [{"role": role, "content": [{"type": "text", "text": text}]} for role, text in CHAT]}, "Q"),
        ({"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}], "source": "forum"}, "Q"),
        (
            {
                "system": "",
                "mask": "User",
                "conversations": [{"from": role.title(), "value": text} for role, text in CHAT],
            },
            "Q",
        ),
    ],
)
def test_every_shape_becomes_a_conversation(row, prompt):
    for name, content in (("a.jsonl", lines([row])), ("a.parquet", parquet([row]))):
        (example,) = read(name, content)
        assert turns(example) == [("user", prompt), ("assistant", "A")]
        assert (example.answers, example.is_completion) == (["A"], "completion" in row)


def test_a_list_of_answers_trains_the_first_and_keeps_all():
    (example,) = read("a.jsonl", lines([{"system": "Be brief.", "question": "Q", "answer": ["one", 1]}]))
    assert turns(example) == [("system", "Be brief."), ("user", "Q"), ("assistant", "one")]
    assert example.answers == ["one", "1"]


def test_sources_are_cited_after_the_answer_when_asked_for():
    content = lines([{"question": "Q", "answer": "A", "source": source} for source in ("d1", ["d1", 2], None)])
    examples = read("a.jsonl", content, columns=("source=source",))
    assert [turns(example)[1][1] for example in examples] == ["A<url>d1</url>", "A<url>d1</url><url>2</url>", "A"]
    assert (examples[1].answers, examples[1].sources) == (["A"], ["d1", "2"])
    assert turns(read("a.jsonl", content)[0])[1][1] == "A"


def test_numbers_keep_their_spelling():
    content = "".join(f'{{"question": "Q", "answer": {value}}}\n' for value in ("1.50", "0", "0.0000001", "true"))
    assert [example.answers[0] for example in read("a.jsonl", content)] == ["1.50", "0", "0.0000001", "true"]


def test_columns_maps_other_names_and_settles_doubt():
    (example,) = read(
        "a.csv", "My title\nFrage;Antwort;answer\nQ;A;other\n", columns=("instruction=Frage", "output=antwort")
    )
    assert turns(example) == [("user", "Q"), ("assistant", "A")]
    assert read("a.csv", "text,stars\nGood.,5\n", columns=("text=text",))[0].document == "Good."
    assert read("a.csv", "text,stars\nGood.,5\n", columns=("input=text", "output=stars"))[0].answers == ["5"]


def test_prompts_need_no_answers():
    for name, content in (("a.txt", "One, two?\n\n{Three}?\n"), ("a.csv", 'prompt\n"One, two?"\n{Three}?\n')):
        examples = read(name, content, need_answers=False)
        assert [turns(example) for example in examples] == [[("user", "One, two?")], [("user", "{Three}?")]]


GOOD = '{"question": "Q", "answer": "A"}\n'
BAD = [
    ("a.jsonl", GOOD * 2 + '{"question": {"a": 1}, "answer": "A"}', "a.jsonl, line 3: question must be text"),
    ("a.jsonl", GOOD + '\n{"question": "Q", "ans\n' + GOOD, "a.jsonl, line 3: not valid JSON"),
    ("a.jsonl", GOOD + '{"question": "Q"}', "line 2: no answer found: the columns are 'question'"),
    ("a.jsonl", GOOD + '"words"', "line 2: a row must be an object"),
    ("a.jsonl", GOOD + '{"question": "\\ud83d", "answer": "A"}', "line 2: question holds half a character"),
    ("a.jsonl", GOOD + '{"a":' * 100 + "1" + "}" * 100, "line 2: a row may nest 64 levels"),
    ("a.json", "[" * 100_000, "line 1: a row may nest 64 levels"),
    ("a.json", f"[\n{GOOD},{GOOD},", "line 3: the JSON array is never closed"),
    ("a.json", f'[\n{GOOD},{{"question": "Q",\n"answer": A}}]', "line 4: not valid JSON"),
    ("a.jsonl", '{"messages": [{"role": "narrator", "content": "x"}]}', "line 1: .*not 'narrator'"),
    ("a.jsonl", '{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "content must be text"),
    ("a.jsonl", '{"mask": "Assistant", "conversations": [{"from": "User", "value": "x"}]}', "mask leaves user"),
    ("a.csv", "Frage,Antwort\nQ,A\n", "'frage', 'antwort'.*--columns"),
    ("a.csv", "text,stars\nGood.,5\n", "'text', 'stars'.*--columns"),
    ("a.csv", "question,answer,response\nQ,A,B\n", "answer or response could hold the answer.*--columns"),
    ("a.csv", "question,answer,answer\nQ,A,B\n", "two columns are named answer"),
    ("a.csv", 'question,answer\n"Q\nQ",A\nQ,yes, of course\n', "a.csv, line 4: more values than the header"),
    ("a.csv", 'question,answer\nQ,"never closed\nQ,A\n', "a.csv, line 2: unexpected end of data"),
    ("a.csv", "question,answer\nWho?,Erdoğan spoke.\n".encode("cp1254"), "its few accents fit several code pages"),
    ("a.parquet", parquet()[:-20], "cannot read a.parquet"),
    ("a.jsonl.gz", gzip.compress(GOOD.encode() * 9)[:-9], "cannot read a.jsonl.gz"),
    ("a.xlsx", workbook([HEADER, *CELLS], [HEADER, *CELLS]), "on the sheets Sheet1, Sheet2"),
    ("a.xlsx", workbook([["question", "answer"], ["Half?", 0.5]], number_format="0%"), "row 2: answer is a formatted"),
    (
        "a.xlsx",
        workbook([["question", "answer"], ["When?", datetime.date(2024, 3, 1)]], number_format="d-mmm"),
        "row 2",
    ),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_file_is_refused_with_its_cause(name, content, message):
    with pytest.raises(UserError, match=message):
        read(name, content)


def test_a_row_past_the_limit_is_refused():
    with pytest.raises(UserError, match="line 1: text has more than 500,000 white-space"):
        read("a.jsonl", json.dumps({"text": " " * 2_000_000 + "a"}))
    with pytest.raises(UserError, match="line 2: a row may hold 16,000,000 characters"):
        read("a.jsonl", GOOD + json.dumps({"text": "a" * MAX_ROW_CHARACTERS}))


def test_grammar_and_folders_bring_their_own_validation_split():
    with pytest.raises(UserError, match="datasets_grammar/grammar_train.csv"):
        find_source("grammar")
    train, val = (Path(f"datasets_grammar/grammar_{split}.csv") for split in ("train", "validation"))
    train.parent.mkdir()
    train.touch(), val.touch()
    for name in ("grammar", "grammar_dataset", "datasets_grammar"):
        assert (find_source(name).train, find_source(name).val) == ([train], [val])


CONFIGS = """---
configs:
- config_name: small
  data_files: small.csv
- config_name: full
  default: true
  data_files:
  - {split: train, path: [rows/a.csv, "rows/b*"]}
  - {split: validation, path: held.csv}
---
"""


def folder_of(names):
    for name in names.split():
        Path("set", name).parent.mkdir(parents=True, exist_ok=True)
        Path("set", name).write_text(CONFIGS if name == "README.md" else "")
    return "set"


@pytest.mark.parametrize(
    ("train", "val", "unused"),
    [
        ("train.jsonl", "", "more.jsonl"),
        ("training.csv", "dev.csv", "notes.txt testing.csv"),
        (
            "data/train-00000-of-00002.parquet data/train-00001-of-00002.parquet",
            "data/test-00000-of-00001.parquet",
            "a.csv",
        ),
        ("train/data-00000-of-00001.arrow", "validation/data-00000-of-00001.arrow", "test/data-00000-of-00001.arrow"),
        ("part-0.jsonl part-1.jsonl part-10.jsonl", "", "old/part-0.jsonl"),
        ("qa.jsonl", "", "old/train.jsonl"),
        ("a.md b.txt", "", ""),
        ("rows/a.csv rows/b.csv", "held.csv", "small.csv"),
    ],
)
def test_a_folders_files_are_sorted_as_datasets_does_and_named(train, val, unused, capsys):
    beside = "README.md" if "rows/" in train else "dataset_info.json train/state.json .hidden.csv"
    source = find_source(folder_of(f"{train} {val} {unused} {beside}"))
    assert [source.train, source.val] == [[Path("set", name) for name in names.split()] for names in (train, val)]
    assert capsys.readouterr().err.strip().partition("not using ")[2] == unused.replace(" ", ", ")


@pytest.mark.parametrize(
    "names",
    ["v1/train.csv v2/train.csv", "train_1k.csv train_10k.csv", "qa_v1.csv qa_v2.csv", "train_100.csv train_500.csv"],
)
def test_rival_sets_are_not_merged_as_shards(names):
    with pytest.raises(UserError, match="several sets"):
        find_source(folder_of(names))


def test_a_prompt_keeps_its_row():
    (example,) = read("a.csv", "Id,Prompt,label,category\nT-1,Why?,a,b\n", need_answers=False)
    assert example.row == {"Id": "T-1", "Prompt": "Why?", "label": "a", "category": "b"}


HUB_FILES = {
    "tatsu-lab/alpaca": {"data/train-00000-of-00001-a09b74b3ef9c3b56.parquet": parquet()},
    "openai/gsm8k": {
        f"{config}/{split}-00000-of-00001.parquet": parquet(rows)
        for config in ("main", "socratic")
        for split, rows in (("train", ROWS[:4]), ("test", ROWS[4:]))
    }
    | {"README.md": b"---\nconfigs:\n- {config_name: main, data_dir: main}\n- {config_name: socratic}\n---\n"},
}


def test_named_sets_and_paths_on_the_hub_and_then_without_it(monkeypatch):
    def row_counts(name):
        source = find_source(name)
        return [len(list(rows_in(files, ()))) for files in (source.train, source.val)]

    gsm8k = "hf://datasets/openai/gsm8k"
    with local_hub(monkeypatch) as hub:
        for repo, files in HUB_FILES.items():
            for name, content in files.items():
                Path("repos", repo, name).parent.mkdir(parents=True, exist_ok=True)
                Path("repos", repo, name).write_bytes(content)
            hub.publish(repo, Path("repos", repo))
        names = ["alpaca_dataset", "gsm8k", f"{gsm8k}/main", f"{gsm8k}/main/test-00000-of-00001.parquet"]
        assert [*map(row_counts, [*names, f"{gsm8k}/main/train-*"])] == [[6, 0], [4, 2], [4, 2], [2, 0], [4, 0]]
        for name, message in ((gsm8k, "several sets"), (f"{gsm8k}/no.csv", "no file no.csv")):
            with pytest.raises(UserError, match=message):
                find_source(name)

        hub.stop()
        hub.new_launch()
        shutil.rmtree("hub-cache")
        for name, message in (("alpaca", "--dataset PATH.*--dataset sample"), (gsm8k, "openai/gsm8k.*network")):
            with pytest.raises(UserError, match=message):
                find_source(name)
