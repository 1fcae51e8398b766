"""Tiny random models and data, ways to run finetune.py on them, and the plain transformers loop that it must match."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers
from safetensors.torch import load_file
from toy_tokenizer import make_tokenizer

import finetune
import sample
from corpus.open import open_datasets
from data import Loader
from device import Device
from flags import parse
from pretrained.tokenizer import load_tokenizer

ROOT = Path(__file__).parent.parent
ARCHITECTURES = ["gpt2", "llama", "mistral", "qwen2", "qwen3"]
RECIPE = "--batch_size 4 --max_steps 4 --learning_rate 1e-3 --schedule constant --warmup_steps 0"
CHECKS = "--val_size 3 --eval_interval 0 --max_new_tokens 2"
COMMON = f"--init base --device cpu --dtype float32 {RECIPE} {CHECKS}".split()
# `make floors` has older libraries than some references and the qaic stand-in need.
HAS_TRANSFORMERS_5 = int(transformers.__version__.split(".")[0]) >= 5
OWN_DTYPE = {} if HAS_TRANSFORMERS_5 else {"torch_dtype": "auto"}
needs_transformers_5 = pytest.mark.skipif(not HAS_TRANSFORMERS_5, reason="its reference is transformers 5")
needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


def make_model(architecture="gpt2", folder="base", chat_template=None, **settings):
    if "rope_parameters" in settings and not HAS_TRANSFORMERS_5:
        pytest.skip("transformers 4 ignores rope_parameters")
    sizes = {"vocab_size": make_tokenizer(Path(folder), chat_template), "initializer_range": 0.1}
    sizes["eos_token_id"] = sizes["bos_token_id"] = sizes["vocab_size"] - 3
    if architecture == "gpt2":
        sizes |= {"n_layer": 2, "n_head": 2, "n_embd": 32, "n_positions": 512}
        sizes |= {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    else:
        sizes |= {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2, "hidden_size": 64}
        sizes |= {"intermediate_size": 48, "max_position_embeddings": 512, "head_dim": 16}
        sizes |= {"tie_word_embeddings": architecture == "llama"} | (
            {"head_dim": 32} if architecture == "qwen3" else {}
        )
    torch.manual_seed(0)
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(architecture, **sizes | settings)
    )
    for weight in model.parameters():
        if weight.dim() == 1:  # zeros and ones would hide a bias or a gain that is not loaded
            weight.data += 0.1 * torch.randn_like(weight)
    model.save_pretrained(folder)
    return model.eval()


def write_rows(path, rows):
    Path(path).write_text("".join(json.dumps(row) + "\n" for row in rows))


def make_rows(count=13, path="rows.jsonl", seed=0):
    draw = random.Random(seed)

    def words(most):
        return " ".join(draw.choices(["red", "sky", "the", "task", "7", "Yes"], k=draw.randint(1, most)))

    rows = [{"instruction": f"{words(3)} {n}", "input": words(3) * (n % 2), "output": words(12)} for n in range(count)]
    write_rows(path, rows)


def words_for(flags):
    """A second --dataset would add to the first, so the usual one is given only if `flags` has none."""
    if torch.__version__ < "2.10" and ("--pipeline_parallel" in flags or "qaic" in flags):
        pytest.skip("pipelines and the qaic stand-in need a newer torch")
    return [*COMMON, *flags.split(), *([] if "--dataset" in flags.split() else ["--dataset", "rows.jsonl"])]


def options_for(flags=""):
    return parse("finetune", words_for(flags))


def train(flags="", out="run"):
    """Runs finetune.py in this process."""
    return Path(finetune.main(options_for(f"--output_dir {out} {flags}"))["folder"])


def load_engine(init, options):
    """As sample.py loads it."""
    return sample.load(Device(options), replace(options, init=str(init)))


def command(flags="", out="run", ranks=1, script=ROOT / "finetune.py"):
    launcher = ["-m", "torch.distributed.run", "--standalone", f"--nproc-per-node={ranks}"] if ranks > 1 else []
    return [sys.executable, *launcher, str(script), *words_for(f"--output_dir {out} {flags}")]


def launch(flags="", out="run", ranks=1, check=True, **environment):
    """Runs finetune.py as a user would."""
    done = subprocess.run(
        command(flags, out, ranks), capture_output=True, text=True, env=os.environ | environment, timeout=600
    )
    assert done.returncode == 0 or not check, done.stderr
    return done


def logged(run, name="loss"):
    rows = map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())
    return [row[name] for row in rows if name in row]


def saved_weights(run):
    return load_file(Path(run, "model", "model.safetensors"))


def reload(folder):
    model, report = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **OWN_DTYPE)
    assert not any(report.values()), report
    return model


def logits_of(model, length=40):
    with torch.no_grad():
        return model(torch.randint(256, (2, length), generator=torch.Generator().manual_seed(0)))[0]


def summed_loss(model, ids, labels):
    logits = model(torch.tensor(ids).long()[None]).logits[0, :-1]
    return F.cross_entropy(logits, torch.tensor(labels[1:]).long(), reduction="sum")


def plain_loop(model, flags=""):
    """Trains a transformers model one example at a time, with torch's AdamW. Returns what metrics.jsonl should say."""
    options = options_for(flags)
    data = open_datasets(options, load_tokenizer("base"), 512)
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    groups = [
        {"params": [w for w in trained if w.dim() > 1]},
        {"params": [w for w in trained if w.dim() < 2], "weight_decay": 0},
    ]
    optimizer = torch.optim.AdamW(groups, options.learning_rate, weight_decay=options.weight_decay)

    def mean_loss(examples):
        return sum(summed_loss(model, *pair) for pair in examples) / sum(
            (labels != -100).sum() for _, labels in examples
        )

    val = [split[index] for split in data.val.values() for index in range(len(split))]
    expected = {"loss": [], "grad_norm": [], "val_loss": [mean_loss(val).item()]}
    for step in range(options.max_steps):
        indices = Loader(data.train, options.batch_size, options.seed, None, step).indices()
        loss = mean_loss([data.train[index] for index in indices])
        loss.backward()
        expected["loss"].append(loss.item())
        expected["grad_norm"].append(torch.nn.utils.clip_grad_norm_(trained, options.grad_clip).item())
        optimizer.step()
        optimizer.zero_grad()
    expected["val_loss"].append(mean_loss(val).item())
    return expected


def assert_matches(run, model, expected):
    """The run's figures are the plain loop's, and transformers loads the same weights from its folder."""
    for name, values in expected.items():
        assert logged(run, name) == pytest.approx(values, rel=1e-4), name
    ours = reload(Path(run, "model"))
    torch.testing.assert_close(logits_of(ours), logits_of(model), atol=6e-4, rtol=0)  # AdamW magnifies rounding
    for name, weight in model.state_dict().items():
        # A key bias has no true gradient, so AdamW moves it by rounding noise alone.
        if not name.endswith(("c_attn.bias", "k_proj.bias")):
            assert (ours.state_dict()[name] - weight).abs().mean() < 1e-6, name
