"""The device (qaic, cuda, mps or cpu), its precision, the other ranks, and DDP."""

import importlib
import os
import platform
import re
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from config import DeviceOptions, seconds_in
from data import Batch
from model import GPTConfig
from util import UserError, free_host_memory, peak_host_memory, usable_cores

T = TypeVar("T")
BACKENDS = {"cpu": "gloo", "cuda": "nccl", "qaic": "qccl"}
HOW_TO_GET = {
    "qaic": "install Qualcomm's Cloud AI SDK and its torch_qaic wheel (in /opt/qti-aic/integrations/torch_qaic/), and "
    "check QAIC_VISIBLE_DEVICES",
    "cuda": "install a CUDA build of torch (pytorch.org/get-started), and check nvidia-smi and CUDA_VISIBLE_DEVICES",
    "mps": "it needs a Mac with Apple silicon",
}


def count_of(kind: str) -> int:
    if kind == "qaic":
        try:
            importlib.import_module("torch_qaic")  # registers torch.qaic and the qccl backend
        except ImportError:
            return 0
    module = getattr(torch, kind)
    return module.device_count() if module.is_available() else 0


def choose_device(asked: str) -> torch.device:
    if asked == "auto":  # importing torch_qaic can abort the process where there is no card
        asked = (
            "qaic" if any(Path("/dev/accel").glob("*")) and count_of("qaic") else "cuda" if count_of("cuda") else "cpu"
        )
    if not (match := re.fullmatch(r"(cpu|mps)|(cuda|qaic)(?::(\d+))?", asked)):
        raise UserError(f"device must be auto, cpu, cuda[:N], mps or qaic[:N], not {asked!r}")
    kind, index = match[1] or match[2], match[3]
    if kind == "cpu":
        return torch.device("cpu")
    if not (count := count_of(kind)):
        raise UserError(f"no {kind} device is available: {HOW_TO_GET[kind]}; or pass --device cpu")
    if "LOCAL_RANK" in os.environ:
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        if index is not None:
            raise UserError(f"under torchrun each rank takes its own device; pass --device {kind}, with no index")
        if ranks > count:
            raise UserError(f"{ranks} ranks need {ranks} {kind} devices and there are {count}; lower --nproc-per-node")
        index = os.environ["LOCAL_RANK"]
    if int(index or 0) >= count:
        raise UserError(f"there is no {asked}: the {kind} devices are numbered 0 to {count - 1}")
    return torch.device(kind, int(index or 0))


def cpu_has_bfloat16() -> bool:
    """Without these instructions, and oneDNN to use them, bfloat16 is emulated and slower than float32."""
    try:
        return torch.ops.mkldnn._is_mkldnn_bf16_supported() and torch.cpu._is_avx512_bf16_supported()
    except AttributeError:  # both are private, and a build without oneDNN lacks the first
        return False


def choose_dtype(asked: str, kind: str) -> torch.dtype:
    lacks_bfloat16 = kind == "qaic" or (kind == "cuda" and not torch.cuda.is_bf16_supported(including_emulation=False))
    if asked == "bfloat16" and lacks_bfloat16:
        raise UserError(f"this {kind} device has no bfloat16; pass --dtype float16 or float32")
    if asked != "auto":
        return getattr(torch, asked)
    if kind == "cpu":
        return torch.bfloat16 if cpu_has_bfloat16() else torch.float32
    if kind == "mps":
        return torch.float32
    return torch.float16 if lacks_bfloat16 else torch.bfloat16


def choose_threads(local_ranks: int) -> int:
    """The user's own setting, or else this rank's share of the cores."""
    environment = psutil.Process(os.getppid()).environ() if "TORCHELASTIC_RUN_ID" in os.environ else os.environ
    if {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & set(environment):  # torchrun's, since it sets 1 for its workers
        return torch.get_num_threads()
    return max(1, min(usable_cores(), psutil.cpu_count(logical=False) or 1) // local_ranks)


def is_out_of_memory(error: BaseException) -> bool:
    says_so = re.search("out of memory|can't allocate memory|bad_alloc", str(error), re.IGNORECASE) is not None
    return isinstance(error, torch.OutOfMemoryError | MemoryError) or (isinstance(error, RuntimeError) and says_so)


class Device:
    def __init__(self, options: DeviceOptions) -> None:
        self.where = choose_device(options.device)
        self.kind = self.where.type
        self.module = getattr(torch, self.kind)  # torch.cuda and its like
        self.rank, self.world_size = int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))
        self.local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.splits_model = options.splits_model and self.world_size > 1  # then all ranks run every pass together
        if self.kind == "cpu":
            torch.set_num_threads(choose_threads(self.local_ranks))
            for cache in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
                os.environ.setdefault(cache, "128")  # oneDNN keeps megabytes for each shape, and shapes keep changing
        if self.kind == "cuda":
            torch.backends.cuda.enable_cudnn_sdp(False)  # cuDNN plans afresh for each new length
            # Batches differ in size, which fragments fixed segments. Windows and WSL2 cannot expand them.
            if "PYTORCH_ALLOC_CONF" not in os.environ and not re.search("(?i)windows|microsoft", platform.platform()):
                os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")
        if self.kind in ("cuda", "qaic"):
            self.module.set_device(self.where.index)
        self.dtype = choose_dtype(options.dtype, self.kind)
        self.is_mainstream = self.kind in ("cpu", "cuda")  # it has fused AdamW, every collective, and fast/
        if options.compile == "true" and not self.is_mainstream:
            raise UserError(f"{self.kind} cannot compile; drop --compile")
        if self.world_size > 1:
            self.timeout = timedelta(seconds=seconds_in(options.timeout))
            if not dist.is_initialized():
                dist.init_process_group(BACKENDS[self.kind], timeout=self.timeout)
            self.hosts: Any = dist.new_group(backend="gloo", timeout=self.timeout)  # qccl cannot send objects

    def __enter__(self) -> "Device":
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        elif is_out_of_memory(error):
            raise UserError(
                "out of memory; try a lower --micro_batch_tokens, --use_peft, or --parallel fsdp on several devices"
            ) from error
        elif (
            self.world_size > 1
            and isinstance(error, RuntimeError)
            and re.search("gloo|NCCL|peer|Timed out", str(error))
        ):
            raise UserError(f"lost touch with another rank ({error}); repeat the command to resume") from error

    def close(self) -> None:
        if self.world_size > 1:
            self.gather(None)
            dist.destroy_process_group()
            del self.hosts  # a group that lives until the interpreter exits can abort it

    def autocast(self) -> AbstractContextManager:
        if self.dtype == torch.float32:
            return nullcontext()
        return torch.autocast(self.kind, self.dtype, cache_enabled=False)  # a graph cannot hold cached casts

    def send(self, tensor: Tensor) -> Tensor:
        """On CUDA the copy is queued. torch does not reuse a pinned buffer until its copy is done."""
        is_cuda = self.kind == "cuda"
        return (tensor.pin_memory() if is_cuda else tensor).to(self.where, non_blocking=is_cuda)

    def seed(self, seed: int) -> None:
        """Not torch.manual_seed, which spends a millisecond on the kinds of device that are absent."""
        torch.default_generator.manual_seed(seed)
        if self.kind != "cpu":
            (self.module.manual_seed_all if self.kind == "qaic" else self.module.manual_seed)(seed)

    def free_memory(self) -> int:
        """Bytes that this rank may still take."""
        if self.kind == "cuda":
            torch.cuda.empty_cache()
        if hasattr(self.module, "mem_get_info"):
            return self.module.mem_get_info()[0]
        return free_host_memory(self.local_ranks)

    def peak_memory(self) -> int | None:
        if self.kind == "cuda":
            return torch.cuda.max_memory_allocated()
        return peak_host_memory() if self.kind == "cpu" else None

    def describe(self) -> str:
        if self.kind == "cuda":
            return torch.cuda.get_device_name(self.where)
        return f"{platform.machine()} CPU, {torch.get_num_threads()} threads" if self.kind == "cpu" else self.kind

    def gather(self, value: T) -> list[T]:
        """Every rank's value, on every rank."""
        values: list[Any] = [value] * self.world_size
        if self.world_size > 1:
            dist.all_gather_object(values, value, group=self.hosts)
        return values

    def any(self, flag: bool) -> bool:
        """Agreed between the hosts, so it does not wait for the device."""
        if self.world_size == 1:
            return flag
        votes = torch.tensor([int(flag)])
        dist.all_reduce(votes, group=self.hosts)
        return bool(votes)

    @contextmanager
    def failing_together(self) -> Iterator[None]:
        """If one rank meets a mistake or a full disk in here, all stop with its message."""
        failure = None
        try:
            yield
        except (UserError, OSError) as error:
            failure = error
        if message := next(filter(None, self.gather(failure and str(failure))), None):
            raise failure if isinstance(failure, UserError) else UserError(message)

    def on_main(self, work: Callable[[], T]) -> T:
        """Rank 0 does the work, and every rank gets its result."""
        with self.failing_together():
            result: Any = work() if self.rank == 0 else None
        return self.gather(result)[0]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a tensor that may be sharded. One on the meta device is another pipeline stage's."""
    return torch.empty(0) if tensor.is_meta else tensor.to_local() if hasattr(tensor, "to_local") else tensor


def whole(tensor: Tensor) -> Tensor:
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def local_grads(parameters: list[nn.Parameter]) -> list[Tensor]:
    return [local(parameter.grad) for parameter in parameters if parameter.grad is not None]


def scale_grads(parameters: list[nn.Parameter], factor: float) -> None:
    if factor != 1 and (grads := local_grads(parameters)):
        torch._foreach_mul_(grads, factor)


def sum_of_squares(tensors: list[Tensor]) -> Tensor:
    """In pieces on a CPU, whose one float32 sum over millions of terms would drop the small ones."""
    if tensors[0].is_cuda:
        return torch.nn.utils.get_total_norm(tensors).square()
    pieces = [piece for x in tensors for piece in x.flatten().split(2**20 if x.is_cpu else 2**30)]
    return torch.stack([piece.dot(piece) if piece.is_cpu else piece.square().sum() for piece in pieces]).sum()


class DataParallel:
    """Each rank holds the whole model, and DDP averages their gradients. parallel/ has a subclass that splits it."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.rank, self.ranks = device.rank, device.world_size  # the data ranks, which each get their own examples
        self.stages = self.tensor_ranks = 1
        self.ddp: DistributedDataParallel | None = None

    def plan(self, config: GPTConfig) -> None:
        """Works out how the model is split, or refuses it. No weight is read yet."""

    def holds(self, layer: str) -> bool:
        return True

    def place(self, module: nn.Module) -> None:
        """Called on each block as soon as it is loaded, and last on the whole model."""

    def wrap(self, criterion: nn.Module) -> nn.Module:
        if self.ranks == 1:
            return criterion
        # The search for unused parameters also keeps DDP's buckets in one order, so that a resume sums alike.
        warnings.filterwarnings("ignore", "find_unused_parameters=True was specified")
        self.ddp = DistributedDataParallel(
            criterion, init_sync=False, gradient_as_bucket_view=True, find_unused_parameters=self.device.kind == "cpu"
        )
        return self.ddp

    def micro_batches(self, batches: list[Batch]) -> Iterator[Batch]:
        """Only the last one's backward pass communicates."""
        with self.ddp.no_sync() if self.ddp else nullcontext():
            yield from batches[:-1]
        yield batches[-1]

    def sum(self, value: Tensor) -> Tensor:
        """Over the data ranks."""
        if self.ranks > 1:
            dist.all_reduce(value)
        return value

    def grad_norm(self, parameters: list[nn.Parameter]) -> Tensor:
        return sum_of_squares(local_grads(parameters)).sqrt()

    def whole(self, name: str, tensor: Tensor) -> Tensor:
        """All of the parameter of this name, or of one of its moments, on the host. Every rank asks together."""
        return tensor.detach().cpu()

    def load(self, state: dict[str, Tensor], read: Callable[[dict[str, Tensor]], None]) -> None:
        """Only rank 0 reads a checkpoint, so it does not matter what the other hosts have in their folders."""
        self.device.on_main(lambda: read(state))
        for tensor in state.values() if self.ranks > 1 else ():
            dist.broadcast(tensor.detach(), src=0)
