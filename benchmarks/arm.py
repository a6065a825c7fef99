"""Count the instructions of the matmuls on Arm, beside llama.cpp's: python -m benchmarks.arm LLAMA_CPP_SOURCE

Both are built into one program, whose every instruction QEMU logs. It runs with two lengths of row, so that the
difference is the inner loop's alone. This needs Debian's g++-aarch64-linux-gnu and qemu-user-static.
"""

import argparse
import subprocess
import tempfile
from pathlib import Path

from gguf import GGMLQuantizationType as Kind
from llvmlite import binding, ir

from core.kernels.cpu.jit import EMITTERS
from core.kernels.cpu.tiles import codes_matmul
from core.kernels.cpu.vectors import I64
from core.kernels.layout import BLOCK, LANES
from core.weights.forms import Form, form_of

FEATURES = {"neon-sdot": ["+dotprod"], "neon-smmla": ["+dotprod", "+i8mm"]}
# llama.cpp's kernels for repacked weights, which it prefers. The names go on as in q4_K_8x4_q8_K.
THEIRS = {
    Kind.Q4_K: {"neon-sdot": "q4_K_8x4_q8_K", "neon-smmla": "q4_K_8x8_q8_K"},
    Kind.Q5_K: {"neon-sdot": "q5_K_8x4_q8_K", "neon-smmla": "q5_K_8x8_q8_K"},
    Kind.Q6_K: {"neon-sdot": "q6_K_8x4_q8_K", "neon-smmla": "q6_K_8x8_q8_K"},
    Kind.Q8_0: {"neon-sdot": "q8_0_4x4_q8_0", "neon-smmla": "q8_0_4x8_q8_0"},
    Kind.Q4_0: {"neon-sdot": "q4_0_4x4_q8_0", "neon-smmla": "q4_0_4x8_q8_0"},
}
COLUMNS = 256
TOKENS = (1, 48)
PROGRAM = """
#include <cstdlib>
extern "C" void ours(void*, void*, long, void*, void*, long, void*, void*, long);
extern "C" void GEMV(int, float*, size_t, void*, void*, int, int), GEMM(int, float*, size_t, void*, void*, int, int);
static float weights[1 << 16], inputs[1 << 16], out[1 << 16];
int main(int, char** words) {
    int columns = atoi(words[2]), tokens = atoi(words[3]);
    if (*words[1] == 'm') ours(weights, weights, columns / 32, inputs, inputs, tokens, weights, out, 64);
    else (tokens == 1 ? GEMV : GEMM)(columns, out, 16, weights, inputs, tokens, 16);
}
"""
COMPILER = ["aarch64-linux-gnu-g++", "-O3", "-std=c++17", "-DNDEBUG", "-ffunction-sections"]


def our_matmul(instruction_set: str, form: Form) -> bytes:
    """As an object file."""
    module = ir.Module()
    function = ir.Function(module, ir.FunctionType(ir.VoidType(), [I64] * 9), "ours")
    builder = ir.IRBuilder(function.append_basic_block())
    arguments = [*function.args[:7], I64(0), *function.args[7:]]  # every token starts from the same bias
    codes_matmul(EMITTERS[instruction_set](builder), form, *arguments)
    builder.ret_void()
    target = binding.Target.from_triple("aarch64-unknown-linux-gnu")
    machine = target.create_target_machine(features=",".join(FEATURES[instruction_set]), opt=3)
    parsed = binding.parse_assembly(str(module))
    parsed.triple = machine.triple
    passes = binding.create_pass_builder(machine, binding.create_pipeline_tuning_options(speed_level=3))
    passes.getModulePassManager().run(parsed, passes)
    return machine.emit_object(parsed)


def executed(program: Path, *arguments: object) -> int:
    qemu = ["qemu-aarch64-static", "-cpu", "max", "-singlestep", "-d", "exec,nochain"]
    return subprocess.run([*qemu, program, *map(str, arguments)], capture_output=True, check=True).stderr.count(b"\n")


def for_each_block(program: Path, who: str, tokens: int) -> float:
    """Instructions for 32 weights and one token."""
    short, long = (executed(program, who, columns, tokens) for columns in (COLUMNS, 2 * COLUMNS))
    return (long - short) / (COLUMNS // BLOCK * LANES * tokens)


def compare(instruction_set: str, ggml: Path, folder: Path) -> None:
    includes = [f"-I{ggml / name}" for name in ("include", "src", "src/ggml-cpu")]
    source = ggml / "src/ggml-cpu/arch/arm/repack.cpp"
    processor = "-march=armv8.2-a+fp16" + "".join(FEATURES[instruction_set])
    subprocess.run([*COMPILER, processor, *includes, "-c", source, "-o", folder / "theirs.o"], check=True)
    (folder / "main.cpp").write_text(PROGRAM)
    for kind, kernels in THEIRS.items():
        (folder / "ours.o").write_bytes(our_matmul(instruction_set, form_of(kind)))
        names = [f"-D{shape.upper()}=ggml_{shape}_{kernels[instruction_set]}" for shape in ("gemv", "gemm")]
        linking = ["main.cpp", "ours.o", "theirs.o", "-static", "-Wl,--gc-sections", "-o", "both"]
        subprocess.run([*COMPILER, *names, *linking], cwd=folder, check=True)
        counts = [for_each_block(folder / "both", who, tokens) for tokens in TOKENS for who in ("mull", "llama")]
        print(f"{instruction_set:11} {kind.name:5}", *(f"{count:6.2f}" for count in counts), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", type=Path)
    ggml = parser.parse_args().source.resolve() / "ggml"
    binding.initialize_all_targets()
    binding.initialize_all_asmprinters()
    print("For 32 weights and a token, Mull's and llama.cpp's: with one token, then with 48")
    with tempfile.TemporaryDirectory() as folder:
        for instruction_set in FEATURES:
            compare(instruction_set, ggml, Path(folder))


if __name__ == "__main__":
    main()
