"""The prepared folder: what prepare writes, what finetune and score open, and what can go wrong between."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import pyarrow as pa
import pytest
from tiny import ROOT, write_rows
from toy_tokenizer import CHATML, make_tokenizer
from transformers import AutoTokenizer

import config
import corpus.open as prepared
import prepare_alpaca
from corpus import chunks, folder
from corpus.open import open_datasets, open_for_scoring
from flags import parse
from pretrained.tokenizer import load_tokenizer
from pretrained.tokenizer_files import save_tokenizer
from util import UserError

PROMPT = (
    "Below is an instruction that describes a task. Write a response that appropriately completes the request."
    "\n\n### Instruction:\n{}\n\n### Response:\n"
)
STORED_ROWS = [{"question": f"What is {number} + 1?", "answer": str(number + 1)} for number in range(3)]


@pytest.fixture(autouse=True)
def toy(tmp_path):
    make_tokenizer(tmp_path / "toy")


def sums(count, start=0):
    return [{"instruction": f"Double {number}.", "output": str(2 * number)} for number in range(start, start + count)]


def prepare(*arguments):
    prepare_alpaca.main(parse("prepare", [*arguments, "--tokenizer", "toy"]))


def opened(*arguments, tokenizer="toy", model_context=1024):
    options = parse("finetune", list(arguments))
    return open_datasets(options, load_tokenizer(tokenizer), options.context_length or model_context)


def scored(*arguments, tokenizer="toy"):
    return open_for_scoring(parse("score", list(arguments)), load_tokenizer(tokenizer), 1024)


def prompts(split):
    return [split.question(index).prompt for index in range(len(split))]


def trained(split):
    decode = load_tokenizer("toy").decode
    return [decode(labels[labels != -100]) for _, labels in map(split.__getitem__, range(len(split)))]


def forbid_preparing(monkeypatch):
    monkeypatch.setattr(prepared, "write_folder", lambda *_: pytest.fail("it was prepared again"))


def test_the_arrow_files_equal_a_plain_loop_on_all_cores(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 16)
    write_rows("a.jsonl", rows := sums(200))
    prepare("a.jsonl")
    theirs, expected = AutoTokenizer.from_pretrained("toy"), []
    for row in rows:
        prompt, answer = (
            theirs.encode(PROMPT.format(row["instruction"])),
            theirs.encode(row["output"] + "<|endoftext|>"),
        )
        expected.append({"input_ids": prompt + answer, "labels": [-100] * len(prompt) + answer})
    train, val = (
        pa.ipc.open_file(f"finetune_data/a/{name}.arrow").read_all().select(["input_ids", "labels"]).to_pylist()
        for name in ("train", "val")
    )
    assert (len(train), len(val)) == (190, 10)
    assert train == [row for row in expected if row not in val] and val == [row for row in expected if row in val]
    split = opened("--dataset", "finetune_data/a").train
    assert [dict(zip(("input_ids", "labels"), map(list, split[index]), strict=True)) for index in range(190)] == train
    assert split.lengths.tolist() == [len(row["labels"]) for row in train]
    assert split.fingerprint == opened("--dataset", "a.jsonl").train.fingerprint


def test_the_report_counts_by_reason_and_marks_the_trained_part(capsys):
    odd = [("Q", " "), ("Q", None), ("Q", "<nooutput>"), ("", "A"), ("Q" * 100, "A")]
    write_rows("a.jsonl", sums(3) + sums(1) + [{"instruction": prompt, "output": answer} for prompt, answer in odd])
    prepare("a.jsonl", "--context_length", "64")
    report = capsys.readouterr().out
    assert "kept 4 examples; left out 5" in report and "1 are duplicates" in report
    assert PROMPT.format("Double 0.") + "[[0<|endoftext|>]]" in report
    meta = json.loads(Path("finetune_data/a/meta.json").read_text())
    assert meta["left_out"] == {"blank answer": 2, "<nooutput>": 1, "blank prompt": 1, "too long": 1}


@pytest.mark.parametrize("truncate", ["true", "false"])
def test_no_usable_example_is_an_error(truncate):
    write_rows("a.jsonl", [{"instruction": "x" * 100, "output": "A"}])
    with pytest.raises(UserError, match="a.jsonl has no usable example: 1 too long.*--context_length"):
        opened("--dataset", "a.jsonl", "--context_length", "64", "--truncate", truncate)


def test_long_examples_are_left_out_or_cut_without_a_stop_token():
    write_rows("a.jsonl", [{"prompt": "x" * size, "completion": "y" * 10} for size in (5, 60, 64, 100)])
    arguments = ["--dataset", "a.jsonl", "--context_length", "64"]
    assert trained(opened(*arguments).train) == ["y" * 10 + "<|endoftext|>"]
    assert trained(opened(*arguments, "--truncate").train) == ["y" * 10 + "<|endoftext|>", "yyyy"]
    split = opened(*arguments, "--train_on_prompt").train
    assert trained(split) == ["xxxxx" + "y" * 10 + "<|endoftext|>"]
    assert split.question(0).prompt_ids == load_tokenizer("toy").encode("xxxxx")


def test_a_long_chat_keeps_the_turns_that_fit():
    texts = ["One?", "Uno", "Two?", "Dos", "Three?", "x" * 200]
    write_rows(
        "a.jsonl", [{"conversations": [{"from": ("human", "gpt")[n % 2], "value": t} for n, t in enumerate(texts)]}]
    )
    split = opened("--dataset", "a.jsonl", "--context_length", "128").train
    assert trained(split) == ["Uno<|endoftext|>Dos<|endoftext|>"]
    assert (split.question(0).prompt, split.question(0).answers) == ("Two?", ["Dos"])


def test_every_token_of_a_long_document_is_trained_once():
    write_rows("a.jsonl", [{"text": (text := "0123456789" * 10), "id": 1}])
    data = opened("--dataset", "a.jsonl", "--context_length", "32")
    assert "".join(trained(data.train)) == text + "<|endoftext|>"
    assert (data.train.lengths.max(), data.template.name, data.train.question(0).answers) == (32, "plain", [])


def test_one_prompt_never_falls_on_both_sides():
    write_rows("a.jsonl", [{"question": f"Name {number % 70}.", "answer": str(number)} for number in range(200)])
    write_rows("b.jsonl", [{"question": f"Name {number}.", "answer": "x"} for number in range(35, 135)])
    for names in (["a.jsonl"], ["a.jsonl", "b.jsonl"]):
        data = opened("--dataset", *names, "--val_size", "30")
        held_out = {prompt for split in data.val.values() for prompt in prompts(split)}
        assert held_out and not held_out & set(prompts(data.train))


def test_val_size_holds_out_of_a_file_and_caps_a_prepared_folder(monkeypatch):
    write_rows("a.jsonl", sums(100))
    for size in (0, 40):
        data = opened("--dataset", "a.jsonl", "--val_size", str(size))
        assert (len(data.train), [len(split) for split in data.val.values()]) == (100 - size, [size] if size else [])
    with pytest.raises(UserError, match="leaves none"):
        opened("--dataset", "a.jsonl", "--val_size", "100")
    prepare("a.jsonl")
    forbid_preparing(monkeypatch)
    data = opened("--dataset", "finetune_data/a", "--val_size", "2")
    assert (len(data.train), len(data.val["a"])) == (95, 2)


def test_a_mixture_has_one_template_and_named_validation_sets():
    write_rows("a.jsonl", [{"prompt": "Say b.", "completion": "b"}])
    write_rows("b.jsonl", sums(2)), write_rows("c.jsonl", sums(3, start=5)), write_rows("d.jsonl", sums(1, start=9))
    assert opened("--dataset", "a.jsonl").template.name == "plain"
    data = opened("--dataset", "a.jsonl", "b.jsonl", "--val_dataset", "c.jsonl", "d.jsonl", "--val_size", "2")
    assert prompts(data.train) == ["Say b.", "Double 0.", "Double 1."]
    assert data.template.tokenizer.decode(data.train.question(0).prompt_ids) == PROMPT.format("Say b.")
    assert {name: prompts(split) for name, split in data.val.items()} == {
        "c": ["Double 5.", "Double 6."],
        "d": ["Double 9."],
    }


def test_scoring_takes_all_of_a_file_and_the_untrained_part_of_a_named_set():
    write_rows("a.jsonl", [{"question": f"Q{number}", "answer": ["A", "B"], "source": "s"} for number in range(50)])
    split, _ = scored("--dataset", "a.jsonl", "--columns", "source=source")
    assert prompts(split) == [f"Q{number}" for number in range(50)]
    assert (split.question(0).answers, split.question(0).sources) == (["A", "B"], ["s"])
    assert prompts(scored("--dataset", "a.jsonl", "--val_size", "2")[0]) == ["Q0", "Q1"]
    held_out = set(prompts(scored("--dataset", "sample")[0]))
    assert held_out and not held_out & set(prompts(opened("--dataset", "sample_dataset", "--val_size", "1").train))
    shorter, _ = open_for_scoring(config.Options(dataset=("sample",), context_length=150), load_tokenizer("toy"), 150)
    assert set(prompts(shorter)) < held_out


def test_completions_are_scored_with_the_template_that_the_model_was_trained_with():
    write_rows("a.jsonl", [{"prompt": "Say b.", "completion": "b"}])
    save_tokenizer(opened("--dataset", "a.jsonl", "--template", "alpaca").template, Path("tuned"))
    assert [scored("--dataset", "a.jsonl", tokenizer=name)[1].name for name in ("toy", "tuned")] == ["plain", "alpaca"]


def test_the_cache_is_used_and_never_stale(monkeypatch):
    write_rows("a.jsonl", sums(1, start=1))
    before = os.stat("a.jsonl")
    assert prompts(opened("--dataset", "a.jsonl").train) == ["Double 1."]
    write_rows("a.jsonl", sums(1, start=2))
    os.utime("a.jsonl", ns=(before.st_atime_ns, before.st_mtime_ns))  # the same size and time
    assert prompts(opened("--dataset", "a.jsonl").train) == ["Double 2."]
    for stop in ("<|im_end|>", "<|endoftext|>"):
        Path("mine.jinja").write_text(CHATML.replace("<|im_end|>", stop))
        assert trained(opened("--dataset", "a.jsonl", "--template", "mine.jinja").train) == ["4" + stop]
    forbid_preparing(monkeypatch)
    assert trained(opened("--dataset", "a.jsonl").train) == ["4<|endoftext|>"]


def test_alpaca_means_the_source_it_was_last_prepared_from(monkeypatch):
    write_rows("alpaca.jsonl", sums(40))
    prepare("alpaca.jsonl")
    make_tokenizer(Path("chatty"), CHATML)
    assert trained(opened(tokenizer="chatty").train)[0].endswith("<|im_end|>")
    write_rows("alpaca.jsonl", sums(60))
    assert len(opened().train) == 57
    prepare()
    os.remove("alpaca.jsonl")
    forbid_preparing(monkeypatch)
    assert len(opened("--val_size", "1").train) == 57
    with pytest.raises(UserError, match="alpaca.jsonl is gone"):
        opened(tokenizer="chatty")


def test_a_folder_that_does_not_suit_the_model_is_refused():
    write_rows("a.jsonl", [*sums(3), {"instruction": "Q", "output": "x" * 100}])
    prepare("a.jsonl", "--output_dir", "ready")
    prepare("a.jsonl", "--output_dir", "other", "--add_tokens", "<new>")
    with pytest.raises(UserError, match="other was prepared for another tokenizer"):
        opened("--dataset", "other")
    with pytest.raises(UserError, match="another template"):
        opened("--dataset", "ready", "--template", "plain")
    with pytest.raises(UserError, match="train_on_prompt=False"):
        opened("--dataset", "ready", "--train_on_prompt")
    with pytest.raises(UserError, match="1 examples longer than the context of 64"):
        opened("--dataset", "ready", model_context=64)
    assert len(opened("--dataset", "ready", "--context_length", "64").train) == 3
    Path("ready/train.arrow").write_bytes(Path("ready/train.arrow").read_bytes()[:-50])
    with pytest.raises(UserError, match="train.arrow is damaged"):
        opened("--dataset", "ready")


def test_the_stored_version_opens_and_a_newer_one_is_refused():
    shutil.copytree(ROOT / "tests/stored/prepared-v1", "stored")
    data = opened("--dataset", "stored")
    assert sorted(prompts(data.train) + prompts(data.val["stored"])) == [row["question"] for row in STORED_ROWS]
    assert sorted(trained(data.train) + trained(data.val["stored"])) == [f"{n}<|endoftext|>" for n in (1, 2, 3)]
    Path("stored/meta.json").write_text(json.dumps({"format_version": folder.FORMAT_VERSION + 1}))
    with pytest.raises(UserError, match="upgrade nanoSFT"):
        opened("--dataset", "stored")


def test_a_bad_row_is_named_and_nothing_is_lost(monkeypatch):
    monkeypatch.setattr(chunks, "CHUNK_ROWS", 4)
    write_rows("a.jsonl", sums(30))
    prepare("a.jsonl", "--output_dir", "ready")
    for bad, message in (
        ('{"instruction": {}, "output": "A"}', "instruction must be text"),
        ("{oops", "not valid JSON"),
    ):
        write_rows("b.jsonl", sums(50))
        Path("b.jsonl").write_text(Path("b.jsonl").read_text() + bad)
        with pytest.raises(UserError, match=f"b.jsonl, line 51: {message}"):
            prepare("b.jsonl", "--output_dir", "ready")
    Path("ready/notes.txt").write_text("mine")
    with pytest.raises(UserError, match="files that prepare did not write"):
        prepare("a.jsonl", "--output_dir", "ready")
    assert len(opened("--dataset", "ready").train) == 29


def test_a_template_error_names_the_row():
    make_tokenizer(Path("toy"), CHATML.replace("assistant\\n", "assistant\\nSure:"))
    write_rows("a.jsonl", sums(1))
    with pytest.raises(UserError, match="a.jsonl, line 1: the template chat does not write"):
        prepare("a.jsonl")


def test_a_killed_prepare_leaves_nothing_that_looks_finished():
    write_rows("a.jsonl", sums(50_000))
    process = subprocess.Popen([sys.executable, ROOT / "prepare_alpaca.py", "a.jsonl", "--tokenizer", "toy"])
    while not Path("finetune_data/.a.partial").exists():
        assert process.poll() is None
        time.sleep(0.01)
    time.sleep(0.2)  # so that its workers are running, and hold the lock too
    process.kill()
    assert process.wait() != 0 and not Path("finetune_data/a").exists()
    write_rows("a.jsonl", sums(3))
    prepare("a.jsonl")
    assert len(opened("--dataset", "finetune_data/a").train) == 3


ONE_RANK = """
import config, corpus.open as prepared
from pretrained.tokenizer import load_tokenizer
write = prepared.write_folder
prepared.write_folder = lambda *arguments: (print("wrote"), write(*arguments))
print(prepared.open_datasets(config.Options(dataset=("a.jsonl",)), load_tokenizer("toy"), 1024).train.fingerprint)
"""


def test_four_ranks_prepare_one_file_once():
    write_rows("a.jsonl", sums(4000))
    command, environment = [sys.executable, "-c", ONE_RANK], os.environ | {"PYTHONPATH": str(ROOT)}
    ranks = [subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    words = [word for rank in ranks for word in rank.communicate(timeout=120)[0].split()]
    assert sorted(words) == [opened("--dataset", "a.jsonl").train.fingerprint] * 4 + ["wrote"]


USERS_CODE = """
def rows(config, tokenizer, split, context_length):
    words = open(config.words).read().split() if split == "learn" else [split]
    return [tokenizer(word, padding="max_length", max_length=context_length) for word in words]

def collator(tokenizer):
    def collate(items):
        batch = tokenizer.pad(items, return_tensors="np")
        batch["labels"] = batch["input_ids"].copy()
        batch["labels"][:, :2] = -100
        return batch
    return collate
"""


def test_a_users_code_with_padding_and_a_collator_that_makes_the_labels():
    Path("mine.py").write_text(USERS_CODE)
    keys = {"preproc_file": "mine.py:rows", "train_split": "learn", "words": "words.txt"}
    Path("data.json").write_text(json.dumps(keys | {"collate_file": "mine.py:collator"}))
    arguments = ["--dataset", "custom_dataset", "--dataset_config", "data.json", "--context_length", "32"]
    for words in ("12345 6789", "1234"):  # what the code reads may change unseen, so it runs each time
        Path("words.txt").write_text(words)
        data = opened(*arguments)
        assert trained(data.train) == [word[2:] for word in words.split()]
        assert trained(data.val["custom"]) == ["lidation"]
    Path("data.json").write_text(json.dumps(keys))
    with pytest.raises(UserError, match="mine.py:rows, learn example 0: it needs input_ids and labels"):
        opened(*arguments)


def test_the_shipped_example_of_a_users_code():
    data = opened("--dataset", "custom_dataset", "--dataset_config", str(ROOT / "examples/data_config.json"))
    assert len(data.train) > len(data.val["custom"]) > 0
    assert data.train.question(0).prompt.endswith("\nQuestion:")


PADS_TO_ANY_LENGTH = """
def rows(config, tokenizer, split, context_length=None):
    import util
    how = {"padding": "max_length" if context_length else True, "max_length": context_length}
    prompt, answer = tokenizer.encode(config.prompt, **how), tokenizer.encode(util.ANSWER, **how)
    ids = prompt + answer
    return [{"input_ids": ids, "attention_mask": [1] * len(ids), "labels": [-100] * len(prompt) + answer}]

def needs_a_length(config, tokenizer, split, context_length):
    return rows(config, tokenizer, split)[: context_length + 1]
"""


@pytest.mark.parametrize(("function", "more"), [("rows", ""), ("rows", "--context_length 64"), ("needs_a_length", "")])
def test_a_users_code_that_pads_imports_its_own_util_and_has_a_yaml_config(function, more):
    Path("mine").mkdir()
    Path("mine/code.py").write_text(PADS_TO_ANY_LENGTH)
    Path("mine/util.py").write_text("ANSWER = 'Yes'")
    Path("mine/data.yaml").write_text(f"preproc_file: code.py:{function}\nprompt: Well?\n")
    data = opened("--dataset", "custom_dataset", "--dataset_config", "mine/data.yaml", *more.split())
    assert (prompts(data.train), trained(data.train)) == (["Well?"], ["Yes"])
    assert sys.modules["util"].UserError is UserError


def test_a_prepared_folder_whose_source_has_changed_says_so(capsys):
    write_rows("a.jsonl", sums(3))
    assert prepare_alpaca.main(parse("prepare", ["a.jsonl", "--tokenizer", "toy"]))["kept"] == 3
    opened("--dataset", "finetune_data/a")
    assert "has changed" not in capsys.readouterr().err
    write_rows("a.jsonl", sums(4))
    opened("--dataset", "finetune_data/a")
    assert "a.jsonl has changed since finetune_data/a was prepared" in capsys.readouterr().err


def test_rows_are_held_out_by_what_the_user_asks():
    assert len(opened("--dataset", str(ROOT / "tests/cases/same_greeting.jsonl")).val["same_greeting"]) > 0
    write_rows("a.jsonl", [row | {"system": system} for row in sums(60) for system in "ABC"])
    hello = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Hello"}]
    write_rows("b.jsonl", [row | {"history": hello} for row in sums(180)])
    for name in "ab":
        data = opened("--dataset", f"{name}.jsonl")
        assert len(data.val[name]) == 9 and not set(prompts(data.val[name])) & set(prompts(data.train))


def test_rows_under_one_system_message_are_held_out_by_the_hash_of_both():
    """As every version has held them out, so that a paused run resumes."""
    write_rows("a.jsonl", [row | {"system": "Be brief."} for row in sums(100)])
    asked = [row["instruction"] for row in sums(100)]
    asked.sort(key=lambda text: hashlib.sha256(f"Be brief.\n{text}".encode()).digest()[:8][::-1])
    assert set(prompts(opened("--dataset", "a.jsonl").val["a"])) == set(asked[:5])


@pytest.mark.parametrize(("rows", "cause"), [(sums(5), "fewer than 20"), (sums(1) * 40, "share each question")])
def test_an_empty_validation_set_is_explained(rows, cause, capsys):
    write_rows("a.jsonl", rows)
    assert not opened("--dataset", "a.jsonl").val and cause in capsys.readouterr().err
    prepare("a.jsonl")
    assert cause in capsys.readouterr().out


def test_a_val_dataset_is_used_whole_and_any_cut_is_told(capsys):
    write_rows("a.jsonl", sums(3)), write_rows("b.jsonl", sums(1200, start=2))
    assert len(opened("--dataset", "a.jsonl", "--val_dataset", "b.jsonl").val["b"]) == 1200
    assert "1 validation examples ask what a training example asks" in capsys.readouterr().err
    prepare("a.jsonl", "--val_dataset", "b.jsonl")
    assert len(opened("--dataset", "finetune_data/a").val["a"]) == 1200
    assert len(opened("--dataset", "finetune_data/a", "--val_size", "10").val["a"]) == 10
    assert "the first 10 of 1,200" in capsys.readouterr().err


@pytest.mark.parametrize("more", ["", "--truncate", "--val_size 15"])
def test_a_named_set_has_one_split_at_any_context_length(more):
    held_out = set(prompts(scored("--dataset", "sample")[0]))
    short = opened("--dataset", "sample", "--context_length", "130", *more.split())
    assert len(short.train) < 380 and not held_out & set(prompts(short.train))
    assert set(prompts(short.val["sample"])) <= held_out


def test_a_chat_model_is_not_scored_on_a_folder_with_another_template():
    write_rows("a.jsonl", sums(40))
    prepare("a.jsonl")
    make_tokenizer(Path("chatty"), CHATML)
    with pytest.raises(UserError, match=r"another template \(alpaca\) than chat"):
        scored("--dataset", "finetune_data/a", tokenizer="chatty")
    assert scored("--dataset", "finetune_data/a", "--template", "alpaca", tokenizer="chatty")[1].name == "alpaca"


def test_system_reaches_the_cache_a_folder_and_scoring():
    write_rows("a.jsonl", sums(40))
    plain, data = opened("--dataset", "a.jsonl"), opened("--dataset", "a.jsonl", "--system", "Be brief.")
    decode = data.template.tokenizer.decode
    assert decode(data.train[0][0]) == "Be brief.\n\n" + decode(plain.train[0][0])
    save_tokenizer(data.template, Path("tuned"))
    assert decode(scored("--dataset", "a.jsonl", tokenizer="tuned")[0][0][0]).startswith("Be brief.")
    prepare("a.jsonl", "--system", "Be brief.")
    assert opened("--dataset", "finetune_data/a").train.fingerprint == data.train.fingerprint
    with pytest.raises(UserError, match="with another --system"):
        opened("--dataset", "finetune_data/a", "--system", "Be long.")


def test_preparing_needs_neither_torch_nor_pandas():
    write_rows("a.jsonl", sums(3))
    code = "import sys, flags, prepare_alpaca, corpus.open; prepare_alpaca.main(flags.parse('prepare', sys.argv[1:]));"
    code += "assert not {'torch', 'pandas'} & set(sys.modules)"
    command = [sys.executable, "-c", code, "a.jsonl", "--tokenizer", "toy"]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": str(ROOT)}, check=True, capture_output=True)
