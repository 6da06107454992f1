"""Compiles every CUDA kernel for each supported GPU, and checks its resources and attention's inner loop.

It needs nvcc but no GPU. Dynamic shared memory is bounded elsewhere: the attention kernels assert theirs as
they compile, and the emulation refuses a launch that asks for more than the static arrays leave of 99 KiB.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
ARCHITECTURES = [80, 86, 89, 90, 120]
REGISTERS_OF_AN_SM = 65536
# The host asks for dynamic shared memory up to the GPU's limit less this much.
MAX_STATIC_BYTES = 2 << 10
# All that a kernel without dynamic shared memory can have.
MAX_STATIC_BYTES_ALONE = 48 << 10
# An SM of the smallest GPUs has 100 KiB, and keeps 1 KiB for each block.
MAX_BYTES_OF_TWO_BLOCKS = 49 << 10
# One tile of 64 keys for heads of 128, as a warp executes it.
TILE_OPCODES = {"HMMA": 128, "LDGSTS": 16, "BAR": 2}  # mma, cp.async and barriers
MAX_TILE_INSTRUCTIONS = 900

# Parts of mangled names.
ATTENTION = re.compile(r"_kernelINS\w*6Tiling")
FORWARD_128 = re.compile(r"attention_kernelINS\w*6TilingINS\w*(Bf16|F16)ELi128ELb0E")
# Appended to the kernels, so that a name in the PTX tells what the host asks for.
PROBE = """
namespace lathe::cuda {
template <int kBytes>
__global__ void forward_bytes() {}
template __global__ void forward_bytes<kForwardBytes<Tiling<Bf16, 128, false>>>();
}
"""


@dataclass(frozen=True)
class Kernel:
    name: str
    registers: int  # of a thread
    spilled_bytes: int
    static_bytes: int
    has_dynamic_memory: bool
    threads: int | None  # its launch bound


def find_tool(name: str) -> str | None:
    """Looks where the build looks for nvcc, and then in NVIDIA's Python packages."""
    homes = [os.environ.get("CUDA_HOME"), os.environ.get("CUDA_PATH")]
    folders = [f"{home}/bin" for home in homes if home]
    folders += [
        *os.get_exec_path(),
        "/usr/local/cuda/bin",
        f"{sysconfig.get_path('purelib')}/nvidia/cu13/bin",
    ]
    return shutil.which(name, path=os.pathsep.join(folders))


def run(*command: str | Path) -> str:
    done = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True, check=False)
    if done.returncode != 0:
        sys.exit(f"{command[0]} failed:\n{done.stdout}")
    return done.stdout


def parse_kernels(ptx: str, log: str) -> list[Kernel]:
    """`log` is the output of ptxas -v."""

    def number(pattern: str, text: str) -> int:
        return sum(int(found) for found in re.findall(pattern, text))

    bodies = {body[: body.index("(")]: body for body in ptx.split(".entry ")[1:]}
    kernels = []
    for entry in log.split("Compiling entry function '")[1:]:
        name = entry[: entry.index("'")]
        kernels.append(
            Kernel(
                name,
                registers=number(r"Used (\d+) registers", entry),
                spilled_bytes=number(r"(\d+) bytes spill stores", entry),
                static_bytes=number(r"(\d+) bytes smem", entry),
                has_dynamic_memory="dynamic_shared" in bodies[name],
                threads=number(r"\.maxntid (\d+)", bodies[name]) or None,
            )
        )
    return kernels


def blocks_in_registers(kernel: Kernel) -> int:
    """A thread's registers come in eights. A kernel without a launch bound runs with 256 threads."""
    return REGISTERS_OF_AN_SM // (-(-kernel.registers // 8) * 8 * (kernel.threads or 256))


def resource_faults(kernel: Kernel) -> list[str]:
    faults = []
    if blocks_in_registers(kernel) < 1:
        faults.append(f"a block does not fit with {kernel.registers} registers for each thread")
    if kernel.static_bytes > (MAX_STATIC_BYTES if kernel.has_dynamic_memory else MAX_STATIC_BYTES_ALONE):
        faults.append(f"it has {kernel.static_bytes} bytes of static shared memory")
    if kernel.spilled_bytes and ATTENTION.search(kernel.name):
        faults.append(f"it spills {kernel.spilled_bytes} bytes")
    return [f"{kernel.name}: {fault}" for fault in faults]


def loop_instructions(listing: str, opcodes: dict[str, int]) -> int | None:
    """The length of the shortest way round a loop that executes each of `opcodes` exactly so many times.

    That is the way of an aligned tile without a mask. Predicated instructions count, as they are issued.
    `listing` is one kernel from nvdisasm.
    """
    code: list[tuple[bool, str, str]] = []  # whether it is predicated, its opcode, its operands
    labels = {}
    for line in listing.splitlines():
        if label := re.match(r"(\.L_\w+):", line):
            labels[label[1]] = len(code)
        elif found := re.match(r"\s+/\*[0-9a-f]+\*/\s+(@\S+\s+)?([A-Z0-9_]+)(.*);", line):
            code.append((bool(found[1]), found[2], found[3]))

    def successors(at: int) -> list[int]:
        predicated, opcode, operands = code[at]
        following = [at + 1] if at + 1 < len(code) else []
        if opcode == "BRA":
            target = labels[operands[operands.index("`(") + 2 : operands.rindex(")")]]
            return [target, *following] if predicated or "," in operands else [target]
        return [] if opcode in ("EXIT", "RET") and not predicated else following

    start = next((at for at, (_, opcode, _) in enumerate(code) if opcode == "HMMA"), None)
    if start is None:
        return None
    lengths = {(start, tuple(opcodes.values())): 0}  # by the next instruction and the counts still to go
    queue = deque(lengths)
    while queue:
        at, before = state = queue.popleft()
        left = tuple(count - (code[at][1] == opcode) for opcode, count in zip(opcodes, before, strict=True))
        for successor in successors(at):
            if successor == start and not any(left):
                return lengths[state] + 1
            if min(left) >= 0 and (reached := (successor, left)) not in lengths:
                lengths[reached] = lengths[state] + 1
                queue.append(reached)
    return None


def check(architecture: int, unit: Path, nvcc: str, nvdisasm: str) -> list[str]:
    """Prints one architecture's figures, and returns its faults."""
    ptx, cubin = unit.with_suffix(f".{architecture}.ptx"), unit.with_suffix(f".{architecture}.cubin")
    target = f"-arch=sm_{architecture}"
    includes = [f"-I{ROOT / folder}" for folder in ("include", "src")]
    run(nvcc, target, "-std=c++20", "--expt-relaxed-constexpr", *includes, "-ptx", unit, "-o", ptx)
    kernels = parse_kernels(ptx.read_text(), run(nvcc, target, "-Xptxas=-v", "-cubin", ptx, "-o", cubin))
    faults = [fault for kernel in kernels for fault in resource_faults(kernel)]
    report = [f"sm_{architecture}: {len(kernels) - 1} kernels"]

    [dynamic_bytes] = re.findall(r"forward_bytesILi(\d+)E", " ".join(kernel.name for kernel in kernels))
    listings = dict(re.findall(r"^\.text\.(\w+):$(.*?)(?=^//-|\Z)", run(nvdisasm, "-c", cubin), re.M | re.S))
    forward = {found[1].lower(): kernel for kernel in kernels if (found := FORWARD_128.search(kernel.name))}
    if len(forward) != 2:
        faults.append("the forward attention kernels for heads of 128 were not found")
    for dtype, kernel in sorted(forward.items()):
        count = loop_instructions(listings[kernel.name], TILE_OPCODES)
        shared = int(dynamic_bytes) + kernel.static_bytes
        report.append(
            f"  {dtype} forward attention: {count} instructions for a tile, {kernel.registers} registers, "
            f"{shared} bytes of shared memory"
        )
        if count is None or count > MAX_TILE_INSTRUCTIONS:
            faults.append(
                f"{dtype} forward attention has no loop of at most {MAX_TILE_INSTRUCTIONS} instructions"
            )
        if shared > MAX_BYTES_OF_TWO_BLOCKS or blocks_in_registers(kernel) < 2:
            faults.append(f"two blocks of {dtype} forward attention do not fit an SM")
    print("\n".join(report), flush=True)
    return [f"sm_{architecture}: {fault}" for fault in faults]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "architectures", nargs="*", type=int, help="such as 80; by default, all that nvcc knows"
    )
    arguments = parser.parse_args()
    nvcc, nvdisasm = find_tool("nvcc"), find_tool("nvdisasm")
    if not nvcc:
        print("Without nvcc, the check of the CUDA kernels is skipped.")
        return
    if not nvdisasm:
        sys.exit("nvdisasm is missing. `make kernel-check` installs it.")
    known = run(nvcc, "--list-gpu-code").split()
    architectures = arguments.architectures or [a for a in ARCHITECTURES if f"sm_{a}" in known]
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(os.cpu_count()) as pool:
        unit = Path(folder) / "kernels.cu"
        sources = sorted((ROOT / "src/backends/cuda").rglob("*.cu"))
        unit.write_text("".join(f'#include "{source}"\n' for source in sources) + PROBE)
        results = pool.map(lambda architecture: check(architecture, unit, nvcc, nvdisasm), architectures)
        faults = [fault for result in results for fault in result]
    if faults:
        sys.exit("\n".join(faults))


if __name__ == "__main__":
    main()
