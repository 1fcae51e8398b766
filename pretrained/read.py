"""What `--init` names -> a config and its tensors, under our names. Loading is strict."""

import zlib
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from config import ModelOptions
from model import GPTConfig, initial_weight
from pretrained import architectures, checkpoint_files
from pretrained.adapter import Adapter, read_adapter
from pretrained.architectures import NOT_WEIGHTS, VISION_WEIGHTS, from_theirs, their_names, usual_spelling
from pretrained.hub import find_file, full_name, model_folder, split_revision
from pretrained.model_config import read_config, with_linear_rope
from pretrained.quantize import Packed, bitsandbytes, from_stored, join_rows, pack, split_off_states, stored_kind
from pretrained.tensor_files import PickledConfig, Stored, fingerprint, open_file, while_unchanged
from pretrained.tokenizer import tokenizer_of
from pretrained.tokenizer_files import fetch_small_files
from util import UserError, read_json, say, say_once

TABLES = ("transformer.wte.weight", "lm_head.weight")  # the tensors with one row a token


@dataclass
class Weights:
    config: GPTConfig
    read: Callable[[str], Tensor]  # raises a UserError if the files have changed since they were opened
    source: str  # opens these weights again, from any working folder
    fingerprint: str
    tokenizer: str = "gpt2"
    hf_config: dict[str, Any] = field(default_factory=dict)
    file_layout: dict[str, tuple[str, bool]] | None = None  # a PyTorch checkpoint's name -> (ours, transposed)
    adapter: Adapter | None = None  # `read` gives its base
    small_files: dict[str, bytes] = field(default_factory=dict)  # those that go into a saved model, by name
    quantize: str | None = None  # the blocks' matrices are 4-bit, and `read` gives the values that those bits stand for
    read_packed: Callable[[str, torch.device], Packed | None] = lambda name, where: None  # None: use `read`


def open_weights(name: str, options: ModelOptions) -> Weights:
    return quantized(open_as_stored(name, options), options.quantize)


def open_as_stored(name: str, options: ModelOptions) -> Weights:
    path = model_folder(Path(name))
    if path.is_file():
        return open_checkpoint_file(path, options.n_head)
    config_file, adapter_config = find_file(name, "config.json"), find_file(name, "adapter_config.json")
    if adapter_config and not (config_file and weight_files(name)):
        return open_adapter(name, adapter_config, options)
    if not config_file:
        raise UserError(f"{name} is not a model: found no config.json there; check the name given to --init")
    if adapter_config:
        say(f"{name} holds a whole model and an adapter. The adapter is not used; to use it, give it its own folder.")
    if "format_version" in read_json(config_file):
        raise UserError(f"the run {name} has saved no model or checkpoint yet")
    if (path / "state.json").exists():
        return open_own_checkpoint(path)
    return open_hugging_face(name, config_file)


def check_names(source: object, expected: set[str], stored: Stored) -> None:
    found = {name for name in stored if not NOT_WEIGHTS.fullmatch(name)}
    for problem, names in (("lacks", expected - found), ("has the unknown", found - expected - {"lm_head.weight"})):
        if names:
            more = f" and {len(names) - 1} more" * (len(names) > 1)
            raise UserError(f"{source} {problem} tensor {min(names)}{more}; it is not a whole model of a known kind")


def has_own_head(stored: Stored, embedding: str) -> bool:
    both = "lm_head.weight" in stored and embedding in stored
    return both and not torch.equal(stored["lm_head.weight"](), stored[embedding]())


def weight_files(name: str) -> list[Path]:
    for filename in ("model.safetensors", "pytorch_model.bin"):
        if whole := find_file(name, filename):
            return [whole]
        if index := find_file(name, f"{filename}.index.json"):
            shards = {shard: find_file(name, shard) for shard in sorted(set(read_json(index)["weight_map"].values()))}
            if missing := [shard for shard, path in shards.items() if not path]:
                raise UserError(f"{name} lacks {missing[0]}; copy or download it again")
            return [path for path in shards.values() if path]
    return []


def open_hugging_face(name: str, config_file: Path) -> Weights:
    hf_config = read_json(config_file)
    quantize = stored_kind(hf_config.pop("quantization_config", None))  # what we save is never packed
    try:
        config = read_config(hf_config)
    except KeyError as error:
        raise UserError(f"the config.json of {name} lacks {error}") from error
    small_files = fetch_small_files(name)  # before the weights, so that a cache which has those has everything
    if not (files := weight_files(name)):
        raise UserError(f"{name} holds neither model.safetensors nor pytorch_model.bin; copy or download it again")
    stored = {usual_spelling(key): read for file in files for key, read in open_file(file)[0].items()}
    if config.architecture == "gemma3":
        say_once(f"Only the language model of {name} is used and saved, so the result cannot read images.")
        stored = {key: read for key, read in stored.items() if not VISION_WEIGHTS.match(key)}
    stored, states = split_off_states(stored) if quantize else (stored, {})

    def read_part(ours: str, theirs: str) -> Tensor:
        if theirs not in states:
            return stored[theirs]()
        matrix = from_stored(theirs, stored[theirs](), states[theirs]).unpack()
        return matrix.T if architectures.is_transposed(config, ours) else matrix  # packed, all are (out, in)

    def read(ours: str) -> Tensor:
        return from_theirs(config, ours, [read_part(ours, theirs) for theirs in their_names(config, ours)])

    def read_packed(ours: str, where: torch.device) -> Packed | None:
        """A checkpoint may leave some layers unpacked, even one of query, key and value."""
        names = their_names(config, ours)
        if not (architectures.is_in_a_block(ours) and states.keys() >= set(names)):
            return None
        return join_rows([from_stored(theirs, stored[theirs](), states[theirs]) for theirs in names], where)

    config.tied_head = config.tied_head and not has_own_head(stored, their_names(config, TABLES[0])[0])
    check_names(
        name, {theirs for ours in architectures.tensor_shapes(config) for theirs in their_names(config, ours)}, stored
    )
    identity = fingerprint([config_file, *files])
    return Weights(
        config,
        while_unchanged(files, read),
        full_name(name),
        identity,
        tokenizer_of(name),
        hf_config,
        small_files=small_files,
        quantize=quantize,
        read_packed=read_packed,
    )


def open_checkpoint_file(path: Path, n_head: int | None) -> Weights:
    """A bare state dict, or nanoGPT's or build-nanogpt's checkpoint. The sizes are read off the tensors."""
    in_file, beside = open_file(path)
    stored = {usual_spelling(name): read for name, read in in_file.items()}
    sizing = ("transformer.wte.weight", "transformer.wpe.weight", "transformer.h.0.mlp.c_fc.weight")
    if not stored.keys() >= set(sizing):
        raise UserError(f"{path} lacks GPT-2's tensors, such as {sizing[0]}; for other models give their whole folder")
    (vocab_size, n_embd), (block_size, _), widening = (stored[name]().shape for name in sizing)
    transposed = widening[1] != n_embd  # saved from transformers' GPT-2
    pickled = beside.get("config")
    saved = beside.get("model_args") or (vars(pickled) if isinstance(pickled, PickledConfig) else {})
    if not (n_head := saved.get("n_head") or n_head):
        n_head = max(1, n_embd // 64)
        say(f"{path} does not store its head count: taking {n_head}, for a head size of 64 (--n_head changes it)")
    config = GPTConfig(
        block_size=block_size,
        vocab_size=vocab_size,
        n_layer=len({name.split(".")[2] for name in stored if name.startswith("transformer.h.")}),
        n_head=n_head,
        n_embd=n_embd,
        n_hidden=widening[transposed],
        bias="transformer.ln_f.bias" in stored,
        activation="gelu" if "model_args" in beside else "gelu_tanh",  # nanoGPT's GELU is the exact one
        tied_head=not has_own_head(stored, sizing[0]),
    )
    check_heads(config)
    check_names(path, set(architectures.tensor_shapes(config)), stored)
    flipped = {name for name in stored if transposed and architectures.is_transposed(config, name)}
    ours = {name: usual_spelling(name) for name in in_file if not NOT_WEIGHTS.fullmatch(name)}
    return Weights(
        config,
        while_unchanged([path], lambda name: stored[name]().T if name in flipped else stored[name]()),
        str(path.resolve()),
        fingerprint([path]),
        file_layout={name: (ours[name], ours[name] in flipped) for name in ours},
    )


def open_own_checkpoint(folder: Path) -> Weights:
    files, hf_config = sorted(folder.glob("*.safetensors")), read_json(folder / "config.json")
    stored = checkpoint_files.read_state(folder)["model"]
    config = replace(read_config(hf_config), bias=stored["bias"])  # a GPT-2's config.json cannot say that it has none
    read = while_unchanged(files, checkpoint_files.weight_reader(folder, architectures.tensor_shapes(config)))
    name = str(folder.resolve())
    return Weights(config, read, name, fingerprint(files), str(folder), hf_config, small_files=fetch_small_files(name))


def open_adapter(name: str, config_file: Path, options: ModelOptions) -> Weights:
    small_files = fetch_small_files(name)
    if not (file := find_file(name, "adapter_model.safetensors") or find_file(name, "adapter_model.bin")):
        raise UserError(f"{name} lacks adapter_model.safetensors; copy or download it again")
    adapter = read_adapter(config_file, file)
    if adapter.base == "scratch":
        raise UserError(f"the adapter {name} is of a random model that was not stored; give its run's model/")
    options = replace(options, n_head=options.n_head or adapter.n_head, quantize=adapter.quantize)
    try:
        base = open_weights(adapter.base, options)
    except UserError as error:
        raise UserError(f"cannot open {adapter.base}, the base of the adapter {name}: {error}") from error
    if adapter.trained_on.get(split_revision(base.source)[0], base.fingerprint) != base.fingerprint:
        raise UserError(f"{adapter.base} has changed since the adapter {name} was trained on it; give its run's model/")
    base = with_new_tokens(base, [token for token in adapter.token_ids if token >= base.config.vocab_size])
    if adapter.rope_scale:
        base = with_rope_scale(base, adapter.rope_scale)
    adapter.check_fits(base.config)
    tokenizer = name if find_file(name, "tokenizer.json") else base.tokenizer
    return replace(
        base,
        adapter=replace(adapter, base=base.source, trained_on={split_revision(base.source)[0]: base.fingerprint}),
        tokenizer=tokenizer,
        fingerprint=base.fingerprint + fingerprint([file]),
        small_files=base.small_files | small_files,
    )


def check_heads(config: GPTConfig) -> None:
    if config.n_embd % config.n_head:
        raise UserError(f"a width of {config.n_embd} does not divide into {config.n_head} heads; set --n_head")


def random_weights(options: ModelOptions, vocab_size: int) -> Weights:
    width = options.n_embd or 768
    heads = options.n_head or max(1, width // 64)
    config = GPTConfig(options.block_size or 1024, vocab_size, options.n_layer or 12, heads, width)
    check_heads(config)
    shapes = architectures.tensor_shapes(config)

    def read(name: str) -> Tensor:
        return initial_weight(config, name, shapes[name], generator_for(name, options.seed))

    return quantized(Weights(config, read, "scratch", "scratch"), options.quantize)


def generator_for(name: str, seed: int) -> torch.Generator:
    """Gives a tensor the same random start on every rank and device, in whatever order tensors are made."""
    return torch.Generator().manual_seed(zlib.crc32(f"{seed} {name}".encode()))


def with_new_tokens(weights: Weights, ids: list[int]) -> Weights:
    """Their rows start at the mean row. Spare rows of a padded vocabulary are used before it grows."""
    if not ids:
        return weights
    config = replace(weights.config, vocab_size=max(weights.config.vocab_size, max(ids) + 1))

    def read(name: str) -> Tensor:
        old = weights.read(name)
        if name not in TABLES:
            return old
        table = torch.cat([old.float(), torch.zeros(config.vocab_size - len(old), old.size(1))])
        table[ids] = table[: min(ids)].mean(dim=0)
        return table

    return replace(weights, config=config, read=read)


def with_rope_scale(weights: Weights, scale: float) -> Weights:
    hf_config = with_linear_rope(weights.hf_config, scale)
    config = replace(read_config(hf_config), vocab_size=weights.config.vocab_size, tied_head=weights.config.tied_head)
    return replace(weights, config=config, hf_config=hf_config)


def quantized(weights: Weights, kind: str | None) -> Weights:
    """Each matrix of the blocks is packed as it is read, from the file's own values whatever the compute dtype."""
    if kind in (None, weights.quantize):
        return weights
    if weights.quantize:
        raise UserError(f"{weights.source} is already in {weights.quantize}; drop --quantize")
    bitsandbytes()  # if it is missing, say so before any long work
    shapes = architectures.tensor_shapes(weights.config)

    def read_packed(name: str, where: torch.device) -> Packed | None:
        is_packed = architectures.is_in_a_block(name) and len(shapes[name]) == 2
        return pack(weights.read(name).to(where), str(kind)) if is_packed else None

    def read(name: str) -> Tensor:
        packed = read_packed(name, torch.device("cpu"))
        return packed.unpack() if packed else weights.read(name)

    return replace(weights, read=read, quantize=kind, read_packed=read_packed)


def copied(weights: Weights) -> Weights:
    """A tensor as it is read keeps all of its file mapped. Holding many would run into `ulimit -v`."""
    return replace(weights, read=lambda name: weights.read(name).clone())


def merged(weights: Weights) -> Weights:
    """The adapter added to its base, in float32, which keeps an update that bfloat16 would round away."""
    if not (adapter := weights.adapter):
        return weights

    def read(name: str) -> Tensor:
        return adapter.merge(weights.config, name, weights.read(name))

    return replace(weights, read=read, adapter=None, quantize=None, read_packed=Weights.read_packed)


def for_inference(weights: Weights) -> Weights:
    """An adapter stays beside a 4-bit base. Their sum would not fit in 4 bits."""
    return weights if weights.quantize else merged(weights)
