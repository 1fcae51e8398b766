"""Flags, config files, other trainers' names for our options, and the options that a run remembers."""

import json
import re
from pathlib import Path

import pytest

import synonyms
from config import FIELDS
from flags import parse
from util import UserError

QEFFICIENT = """model_name tokenizer_name peft_config_file custom_dataset_config run_validation train_batch_size
    val_batch_size context_length gradient_accumulation_steps gradient_checkpointing use_autocast grad_scaler num_epochs
    max_train_step max_eval_step device num_workers_dataloader lr weight_decay gamma seed dataset task_mode use_peft
    peft_method from_peft_checkpoint output_dir save_model save_metrics intermediate_step_save batching_strategy
    enable_sorting_for_ddp convergence_counter convergence_loss use_profiler enable_ddp enable_pp num_pp_stages
    opByOpVerifier dump_logs log_level dataset_config"""


def options_of(words, command="finetune"):
    return parse(command, words.split())


def refusal(words, command="finetune"):
    with pytest.raises(UserError) as error:
        options_of(words, command)
    return str(error.value)


def test_a_repeated_flag_adds_to_a_list_and_replaces_a_config_files():
    Path("a.yaml").write_text("dataset: [x, y]")
    assert options_of("a.yaml --dataset a --seed 1 --dataset b c --data=d --seed 2").dataset == ("a", "b", "c", "d")
    assert options_of("a --dataset b", "prepare").dataset == ("a", "b")


def test_a_comma_stays_in_a_token_a_path_and_a_column():
    Path("a,b.csv").touch()
    words = ["--add_tokens", "<a,b>", ",", "--dataset", "a,b.csv", "c,d", "--metrics", "loss,f1"]
    options = parse("finetune", [*words, "--columns", "instruction=Name, first,output=A"])
    assert (options.add_tokens, options.dataset) == (("<a,b>", ","), ("a,b.csv", "c", "d"))
    assert (options.metrics, options.columns) == (("loss", "f1"), ("instruction=Name, first", "output=A"))


@pytest.mark.parametrize("name", ["output_dir", "init", "template", "system", "dataset_config"])
@pytest.mark.parametrize("value", ["x.py", "x.yaml", "x.json"])
def test_a_value_is_never_taken_for_a_config_file(name, value):
    Path(value).write_text("raise SystemExit")
    assert getattr(options_of(f"--{name} {value}"), name) == value


@pytest.mark.parametrize("text", ["- a list", "-5", "--a-b c", "what is --help", "a=b\nc"])
def test_a_prompt_is_taken_as_typed(text):
    assert parse("sample", ["--prompt", text]).prompt == parse("sample", [f"--prompt={text}"]).prompt == text


def test_a_config_file_may_follow_a_list_or_a_switch_and_json_may_be_examples():
    Path("job.json").write_text('{"context_length": 99}')
    Path("rows.json").write_text('[{"prompt": "a", "answer": "b"}]')
    Path("row.json").write_text('{"prompt": "a", "input": "b", "output": "c"}')
    for options in (
        options_of("--dataset rows.json row.json job.json --truncate"),
        options_of("--dataset rows.json row.json --truncate job.json"),
        options_of("job.json --truncate rows.json row.json", "prepare"),
    ):
        assert (options.dataset, options.context_length, options.truncate) == (("rows.json", "row.json"), 99, True)
    assert "as --dataset" in refusal("rows.json")


def test_yaml_json_and_python_say_the_same():
    same = {"lr": 1e-5, "num_train_epochs": 3.0, "use_peft": True, "system": "no", "max_time": "1:30:00"}
    same |= {"add_tokens": ["<a,b>", "007"], "columns": {"instruction": "Frage"}, "seed": None}
    Path("a.json").write_text(json.dumps(same), encoding="utf-8-sig")
    Path("a.py").write_text("\n".join(f"{name} = {value!r}" for name, value in same.items()))
    yaml = "lr: 1e-5\nnum_train_epochs: 3.0\nuse-peft: yes\nsystem: no\nmax_time: 1:30:00\nseed:\n"
    Path("a.yaml").write_text(yaml + "add_tokens: ['<a,b>', 007]\ncolumns:\n  instruction: Frage\n", encoding="utf-16")
    flags = "--learning_rate 1e-5 --num_epochs 3 --use_peft --system no --max_time 1:30:00 --add_tokens <a,b> 007"
    expected = options_of(f"{flags} --columns instruction=Frage")
    assert options_of("a.json") == options_of("a.py") == options_of("a.yaml") == expected
    assert options_of("--lr 0.5 a.yaml").learning_rate == 0.5


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("bach_size: 4\nbf16: true", "bach_size in a.yaml; did you mean batch_size.*\n.*--dtype bfloat16"),
        ("model:\n  seed: 1", "init takes one value"),
        ("init: [a, b]", "init takes one value"),
        ("dataset: []", "dataset is empty"),
        ("seed: [1", "cannot read the config file a.yaml"),
        ("- seed", "must map options"),
        ("seed: !!python/name:os.getcwd", "cannot read"),
    ],
)
def test_a_faulty_config_file_is_refused(content, message):
    Path("a.yaml").write_text(content)
    assert re.search(message, refusal("a.yaml"))


def test_only_training_splits_the_model():
    Path("a.yaml").write_text("parallel: fsdp")
    assert [options_of("a.yaml", command).splits_model for command in ("finetune", "score", "sample")] == [1, 0, 0]


def test_exact_synonyms_are_accepted():
    theirs = "--model-name-or-path m --lr 0.5 --max_seq_length 64 --max_grad_norm 2 --use_peft True --lora_r 4"
    ours = "--init m --learning_rate 0.5 --context_length 64 --grad_clip 2 --use_peft --lora_rank 4"
    assert options_of(theirs) == options_of(ours) != options_of("")
    assert "option of finetune, not of sample" in refusal("--lr 1", "sample")


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [("tensor_model_parallel_size", "tensor_parallel"), ("pipeline_model_parallel_size", "pipeline_parallel")],
)
def test_nemos_sizes(theirs, ours):
    assert getattr(options_of(f"--{theirs} 2"), ours) == 2


@pytest.mark.parametrize(
    ("flag", "advice"),
    [
        ("--resume", "--output_dir"),
        ("--per_device_train_batch_size 2", "--batch_size"),
        ("--warmup_ratio=0.1", "--warmup_steps"),
        ("--load_in_4bit", "--quantize nf4"),
        ("--lerning_rate 1", "did you mean learning_rate?"),
        ("--max_seq_lenght 1", "did you mean context_length?"),
        ("--neftune_noise_alpha 5", "see --help"),
        ("--lora_bias none", "see --help"),
        ("--dataset", "needs a value"),
        ("trainer.devices=2", "--name value"),
    ],
)
def test_any_other_flag_is_told_what_to_use(flag, advice):
    assert advice in refusal(flag)


def test_every_flag_of_qefficient_is_known():
    for name in QEFFICIENT.split():
        assert synonyms.our_name(name) in FIELDS or name in synonyms.ADVICE | synonyms.SYNONYMS, name


def test_no_name_is_listed_twice():
    names = " ".join([*synonyms.SAME.values(), *synonyms.INSTEAD.values()]).split()
    assert len(names) == len(set(names) - FIELDS.keys())


def test_synonyms_and_advice_name_only_options_that_exist():
    advised = re.findall(r"(?<!torchrun )--(\w+)", " ".join(synonyms.INSTEAD))
    assert {*synonyms.SAME, *advised} <= FIELDS.keys()
