"""Horovod's one home: building it, and summing tensors over ranks. To replace Horovod, edit this file."""

import importlib.metadata
import importlib.util
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path
from typing import TYPE_CHECKING

import psutil

from hpcsim.engine.device import count_gpus
from hpcsim.engine.errors import UserError
from hpcsim.engine.files import read_json

if TYPE_CHECKING:
    import torch

VERSION = "0.28.1"
_CXX20 = (r"CMAKE_CXX_STANDARD 1[47]", "CMAKE_CXX_STANDARD 20")
_PATCHES = {
    # torch's headers have outgrown the C++14 that Horovod asks for.
    "CMakeLists.txt": _CXX20,
    "horovod/torch/CMakeLists.txt": _CXX20,
}
# A CUDA build of torch would otherwise start a CUDA build of Horovod.
_NO_CUDA = {
    "cmake/Modules/FindPytorch.cmake": (r"string\(TOUPPER .* Pytorch_CUDA\)", "set(Pytorch_CUDA FALSE)")
}
_BUILD_FLAGS = ("WITH_PYTORCH", "WITH_MPI", "WITHOUT_GLOO", "WITHOUT_TENSORFLOW", "WITHOUT_MXNET")


def is_built() -> bool:
    """Whether Horovod is installed, and was built against the torch that is installed now."""
    spec = importlib.util.find_spec("horovod")
    if spec is None or spec.origin is None:
        return False
    built = (read_json(Path(spec.origin).with_name("metadata.json")) or {}).get("pytorch", "")
    return built.split("+")[0] == importlib.metadata.version("torch").split("+")[0]


def has_nccl() -> bool:
    if not is_built():
        return False
    import horovod.torch as hvd

    return bool(hvd.nccl_built())


def build(log: Path, *, cores: int) -> None:
    """Against this environment's torch and the first MPI on its PATH.

    With NCCL if the machine has GPUs and nvcc, and that build works. Otherwise gradients are summed on the host.
    """
    if count_gpus() and shutil.which("nvcc"):
        try:
            return _build(
                log.with_stem(f"{log.stem}-nccl"), cores, _PATCHES, {"HOROVOD_GPU_OPERATIONS": "NCCL"}
            )
        except UserError as error:
            print(f"{error} Building without NCCL.", flush=True)
    return _build(log, cores, _PATCHES | _NO_CUDA, {})


def _build(log: Path, cores: int, patches: dict[str, tuple[str, str]], flags: dict[str, str]) -> None:
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", "")])
    for tool in (os.environ.get("CXX", "c++").split()[0], "make", "mpicxx"):
        if not shutil.which(tool, path=path):
            raise UserError(f"Building Horovod needs {tool}. Install it (Debian: build-essential).")
    environment = os.environ | flags | {f"HOROVOD_{flag}": "1" for flag in _BUILD_FLAGS}
    environment |= {"PATH": path, "MAKEFLAGS": f"-j{min(cores, 8)}"}
    log.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as folder, log.open("w") as output:

        def pip(*arguments: str) -> None:
            command = [sys.executable, "-m", "pip", *arguments]
            if subprocess.run(command, env=environment, stdout=output, stderr=output).returncode:
                raise UserError(f"Building Horovod failed at pip {arguments[0]}. See {log}.")

        pip("install", "cmake", "setuptools", "wheel", "cffi")
        pip("download", "--no-deps", "--no-build-isolation", "--dest", folder, f"horovod=={VERSION}")
        shutil.unpack_archive(Path(folder, f"horovod-{VERSION}.tar.gz"), folder, filter="data")
        source = Path(folder, f"horovod-{VERSION}")
        for name, (old, new) in patches.items():
            (source / name).write_text(re.sub(old, new, (source / name).read_text()))
        pip(
            "install", "--no-cache-dir", "--no-build-isolation", "--no-deps", "--force-reinstall", str(source)
        )


def _keep_to_one_core(local_rank: int, local_size: int) -> None:
    """Where the ranks fill their cores, so that Horovod's thread never interrupts another rank's step."""
    cores = sorted(os.sched_getaffinity(0)) if sys.platform == "linux" else []
    if len(cores) == local_size:
        for thread in psutil.Process().threads():
            os.sched_setaffinity(thread.id, [cores[local_rank]])


class Communicator:
    """The ranks that train one network. MPI must be initialised; a communicator of one needs no Horovod."""

    def __init__(self, size: int) -> None:
        self.size, self.rank, self.local_rank = size, 0, 0
        if size > 1:
            # In ms. A longer cycle delays every step, and a much shorter one takes the core from it.
            os.environ.setdefault("HOROVOD_CYCLE_TIME", "0.3")
            import horovod.torch as hvd

            hvd.init()
            self._hvd, self.rank, self.local_rank = hvd, hvd.rank(), hvd.local_rank()
            if hvd.size() != size:
                raise UserError(
                    f"Horovod sees {hvd.size()} of {size} ranks. Run hpcsim build-horovod --force."
                )
            _keep_to_one_core(self.local_rank, hvd.local_size())
            able = hvd.nccl_built() and hvd.local_size() <= count_gpus()
            self._uses_nccl = all(hvd.allgather_object(able))  # one sum cannot mix CPU and CUDA tensors

    def _sendable(self, tensor: torch.Tensor) -> torch.Tensor:
        """A build without NCCL rejects CUDA tensors, and NCCL rejects ranks that share a GPU."""
        return tensor if self._uses_nccl else tensor.cpu()

    def sum(self, tensor: torch.Tensor, name: str) -> None:
        """Replace a tensor by its sum over ranks."""
        if self.size > 1:
            tensor.copy_(self._hvd.allreduce_(self._sendable(tensor), name=name, op=self._hvd.Sum))

    def broadcast(self, tensor: torch.Tensor, name: str) -> None:
        """Replace a tensor by rank 0's."""
        if self.size > 1:
            tensor.copy_(self._hvd.broadcast_(self._sendable(tensor), root_rank=0, name=name))

    def close(self) -> None:
        if self.size > 1:
            self._hvd.shutdown()
