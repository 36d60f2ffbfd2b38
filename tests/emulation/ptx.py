"""Translate a PTX kernel for the interpreter in this directory's C++ files, and launch it on host memory.

Only part of PTX is implemented. Anything else raises a NotImplementedError that names what to add.
"""

import ctypes
import hashlib
import re
import subprocess
import tempfile
from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpudbscan.devices.binaries import load_or_build

SOURCES = sorted(Path(__file__).parent.glob("*.cpp"))
HEADERS = sorted(Path(__file__).parent.glob("*.h"))
COMPILER = ["g++", "-std=c++20", "-march=native", "-O2", "-ftree-vectorize", "-ffp-contract=off", "-fno-math-errno"]
COMPILER += ["-fno-trapping-math", "-fno-strict-aliasing", "-fvisibility-inlines-hidden", "-shared", "-fPIC"]
MAX_OPERANDS = 14
MAX_SHARED_BYTES = 48 << 10  # static and dynamic together, for a kernel that has not opted in to more
INSTRUCTION = np.dtype([("offset", "i8"), ("header", "i4", 5), ("operands", "i4", MAX_OPERANDS)], align=True)
WEAK, STRONG, NON_COHERENT = range(3)
SPECIAL_REGISTERS = ["%tid.x", "%ctaid.x", "%ntid.x", "%nctaid.x", "%laneid"]
SPECIAL_REGISTERS += [*(f"%lanemask_{relation}" for relation in ("eq", "lt", "le", "gt", "ge")), "barrier votes"]

# Inner blocks are indented, so only a function ends with a brace at the start of a line.
FUNCTION = re.compile(r"\.(?:entry|func)\s*(?:\(([^)]*)\))?\s*(\w+)\s*\(([^)]*)\)([^{;]*)\{(.*?)\n\}", re.S)
SHARED_VARIABLE = re.compile(r"\.shared \.align (\d+) \.[bsuf](\d+) ([\w$]+)(\[\d*\])?")
ANY_WIDTH = re.compile(r"(mov|selp)\.\w+|(add|sub|mul\.lo|mad\.lo|neg|not|and|or|xor|shl|bfi)\.(?:[su]\d+|pred)")
STRONG_ACCESS = re.compile(r"(atom|red)\.|(ld|st)\b.*\.(relaxed|acquire|release|volatile)\b")
ACCESS_QUALIFIER = re.compile(r"\.(weak|relaxed|acquire|release|acq_rel|volatile|cta|gpu|sys|nc|ca|cg|cs|v2|v4)\b")


class KernelFault(Exception):
    """On a GPU, this kernel would crash, hang or have undefined results."""


class Launch(ctypes.Structure):
    _fields_ = [
        *((name, ctypes.c_void_p) for name in ("program", "constants", "allocations")),
        ("parameters", ctypes.c_char_p),
        *((name, ctypes.c_uint64) for name in ("constant_count", "allocation_count", "parameter_bytes")),
        *((name, ctypes.c_uint64) for name in ("register_count", "shared_bytes", "block_count", "thread_count")),
        *((name, ctypes.c_uint64) for name in ("seed", "detects_races", "has_non_coherent_loads")),
        *((name, ctypes.c_uint64) for name in ("last_instruction", "instruction_count", "max_block_instructions")),
        ("error", ctypes.c_char * 200),
    ]


class Instruction(NamedTuple):
    opcode: str
    guard: int  # a predicate register, or -1
    guard_value: bool
    operands: list[int]
    offset: int | str  # of an address, or a branch's label
    statement: str


@cache
def load_interpreter():
    processor = subprocess.run([*COMPILER, "-Q", "--help=target"], check=True, capture_output=True).stdout
    digest = hashlib.sha256(b"".join([processor, *map(str.encode, COMPILER), *map(Path.read_bytes, SOURCES + HEADERS)]))
    with tempfile.TemporaryDirectory() as directory:
        library = Path(directory, "interpreter.so")

        def build_library():
            subprocess.run([*COMPILER, "-o", library, *SOURCES], check=True)
            return library.read_bytes()

        library.write_bytes(load_or_build(f"emulator-{digest.hexdigest()[:12]}", build_library))
        return ctypes.CDLL(str(library))


def normalize_opcode(opcode):
    """Remove the qualifiers that make no difference to the interpreter."""
    if re.fullmatch(r"membar\.(cta|gl|sys)|fence(\.(sc|acq_rel))?\.(cta|gpu|sys)", opcode):
        return "fence"
    name = re.sub(r"\.(rn|approx|ftz)\b", "", opcode).replace("bra.uni", "bra")
    name = re.sub(r"\.b(\d+)", r".u\1", name)
    name = re.sub(r"^cvta(\.to)?\.global", "mov", name)
    name = re.sub(r"^bar(rier)?(\.cta)?\.(sync|red\.\w+)(\.aligned)?", r"bar.\3", name)
    if name.startswith(("ld.", "st.", "atom.")):
        name = re.sub(r"^(\w+)\.(?!global|shared|param|local|const)", r"\1.global.", ACCESS_QUALIFIER.sub("", name))
    if name.startswith(("ld.", "st.")):
        name = name.replace(".f", ".u").replace(".s64", ".u64")
    match = ANY_WIDTH.fullmatch(name)
    return (match[1] or match[2]) if match else name


@cache
def find_operation(opcode):
    if (index := load_interpreter().find_operation(normalize_opcode(opcode).encode())) < 0:
        raise NotImplementedError(f"the interpreter lacks {opcode}; add it to the C++ files in tests/emulation")
    return index


def get_ordering(opcode):
    if STRONG_ACCESS.match(opcode):
        return STRONG
    return NON_COHERENT if ".nc." in opcode else WEAK


class Kernel:
    def __init__(self, ptx, name):
        text = re.sub(r"//.*", "", ptx)
        self.functions = {match[2]: match for match in FUNCTION.finditer(text)}
        _, _, parameter, directives, body = self.functions[name].groups()
        symbol, size = re.fullmatch(r"\s*\.param \.align 8 \.b8 (\w+)\[(\d+)\]\s*", parameter).groups()
        self.name, self.parameter_bytes = name, int(size)
        self.max_threads = int(bound[1]) if (bound := re.search(r"\.maxntid (\d+)", directives)) else 1024
        self.registers = {register: index for index, register in enumerate(SPECIAL_REGISTERS)}
        self.constants, self.symbols, self.shared_bytes = {}, {symbol: 0, "WARP_SZ": 32}, 0
        self.allocate_shared_variables(text, body)
        self.instructions, self.labels = [], {}
        self.translate_function(body, scope="", argument_registers={})
        self.program = np.array([self.encode(instruction) for instruction in self.instructions], INSTRUCTION)
        self.constant_table = np.array(list(self.constants.items()), np.uint64)
        self.has_non_coherent_loads = any(get_ordering(each.opcode) == NON_COHERENT for each in self.instructions)

    def allocate_shared_variables(self, text, body):
        """Those that the kernel or a device function names. All `extern` arrays start after the static ones."""
        code = body + "".join(match[5] for match in self.functions.values() if match[0].startswith(".func"))
        variables = [variable for variable in SHARED_VARIABLE.findall(text) if variable[2] in code]
        variables.sort(key=lambda variable: (variable[3] == "[]", -int(variable[0])))
        for alignment, bits, symbol, extent in variables:
            element_count = int(extent[1:-1] or 0) if extent else 1
            self.symbols[symbol] = self.shared_bytes + -self.shared_bytes % int(alignment)
            self.shared_bytes = self.symbols[symbol] + element_count * int(bits) // 8

    def encode(self, instruction):
        opcode, operands = instruction.opcode, instruction.operands
        header = find_operation(opcode), instruction.guard, instruction.guard_value, get_ordering(opcode), len(operands)
        offset = self.labels.get(instruction.offset, instruction.offset)
        return offset, header, operands + [0] * (MAX_OPERANDS - len(operands))

    def get_register(self, name, scope):
        """The index of a register, a special register or a constant. It is allocated on first use."""
        if name in SPECIAL_REGISTERS:
            return self.registers[name]
        if name in self.symbols or re.match(r"[-\d]", name):
            is_float = name[:2] in ("0f", "0d")
            value = int(name[2:], 16) if is_float else int(str(self.symbols.get(name, name)).rstrip("U"), 0)
            index = self.registers.setdefault(value, len(self.registers))
            self.constants[index] = value % 2**64
            return index
        if "." in name or re.match(r"__local|%(n?warpid|n?smid|gridid|clock|globaltimer|\w*smem_size)", name):
            raise NotImplementedError(f"the interpreter lacks {name}")
        return self.registers.setdefault(scope + name, len(self.registers))

    def translate_function(self, body, scope, argument_registers):
        """Append a function's instructions. A call is inlined, with its parameters in `argument_registers`."""
        for statement in re.sub(r"(\$\w+):", r"\1:;", body).split(";"):
            statement = " ".join(statement.lstrip("{} \t\n").split())
            if statement.endswith(":"):
                self.labels[scope + statement[:-1]] = len(self.instructions)
            elif statement.startswith("call"):
                result, callee, *arguments = re.findall(r"\w+", statement.split(" ", 1)[1])
                return_parameter, _, parameters, _, callee_body = self.functions[callee].groups()
                names = [declaration.split()[-1] for declaration in (return_parameter, *parameters.split(","))]
                registers = [self.get_register(name, scope) for name in (result, *arguments)]
                callee_scope = f"{len(self.instructions)}/"
                self.translate_function(callee_body, callee_scope, dict(zip(names, registers, strict=True)))
                self.labels[callee_scope + "end"] = len(self.instructions)
            elif statement and not statement.startswith("."):
                self.translate_statement(statement, scope, argument_registers)

    def translate_statement(self, statement, scope, argument_registers):
        negation, predicate, opcode, operand_text = re.fullmatch(r"(?:@(!?)(\S+) )?(\S+) ?(.*)", statement).groups()
        guard = self.get_register(predicate, scope) if predicate else -1

        def emit(opcode, *names, offset=0):
            operands = [argument_registers.get(name) or self.get_register(name, scope) for name in names]
            self.instructions.append(Instruction(opcode, guard, not negation, operands, offset, statement))

        addresses = re.findall(r"\[([^+\]]+)(?:\+(-?\d+))?\]", operand_text)
        base = addresses[0][0] if addresses else ""
        names = re.findall(r"[-%\w.$]+", re.sub(r"\[.*?\]", "", operand_text))
        if opcode.startswith("shfl") and "|" in operand_text:
            emit(opcode, names[0], *names[2:], names[1])
        elif "|" in operand_text or "!" in operand_text:
            raise NotImplementedError(f"the interpreter lacks the predicate operands of `{statement}`")
        elif opcode.startswith("bra") or (opcode == "ret" and scope):
            emit("bra", offset=scope + (names[0] if names else "end"))
        elif re.fullmatch(r"(func_)?(param|retval)\d+", base) or base in argument_registers:
            emit("mov", *([base, *names] if opcode.startswith("st") else [*names, base]))
        elif addresses:
            offsets = [int(offset or 0) for _, offset in addresses]
            assert len(offsets) == 1 or not any(offsets)
            if opcode.startswith("red."):
                opcode, names = "atom" + opcode.removeprefix("red"), ["_", *names]
            emit(opcode, *(register for register, _ in addresses), *names, offset=offsets[0])
        elif opcode.startswith("mov") and "{" in operand_text:
            if len(names) != 3:
                raise NotImplementedError(f"the interpreter lacks the vector of `{statement}`")
            half_bits = int(opcode[-2:]) // 2
            if operand_text.startswith("{"):
                emit("mov", names[0], names[2])
                emit("shr.u64", names[1], names[2], str(half_bits))
            else:
                emit(f"join.{half_bits}", *names)
        elif types := re.fullmatch(r"cvt\.([su]\d+)\.([su]\d+)", opcode):
            emit(f"extend.{types[2]}", *names)
            if int(types[1][1:]) < 32:  # the destination register may be wider than its type
                emit(f"extend.{types[1]}", names[0], names[0])
        else:
            emit(opcode, *names)

    def launch(self, block_count, thread_count, parameters, arrays, seed=0, detects_races=True, dynamic_shared_bytes=0):
        """Run the kernel with access to nothing but `arrays`. Return the `Launch`, which has the instruction counts."""
        assert len(parameters) == self.parameter_bytes
        assert 0 < block_count < 2**31 and 0 < thread_count <= self.max_threads and thread_count % 32 == 0
        assert self.shared_bytes + dynamic_shared_bytes <= MAX_SHARED_BYTES
        allocations = np.array([np.lib.array_utils.byte_bounds(array) for array in arrays], np.uint64)
        launch = Launch(
            program=self.program.ctypes.data,
            constants=self.constant_table.ctypes.data,
            allocations=allocations.ctypes.data,
            parameters=parameters,
            constant_count=len(self.constants),
            allocation_count=len(allocations),
            parameter_bytes=len(parameters),
            register_count=len(self.registers),
            shared_bytes=self.shared_bytes + dynamic_shared_bytes,
            block_count=block_count,
            thread_count=thread_count,
            seed=seed,
            detects_races=detects_races,
            has_non_coherent_loads=self.has_non_coherent_loads,
        )
        if load_interpreter().run_kernel(ctypes.byref(launch)):
            statement = self.instructions[launch.last_instruction].statement
            raise KernelFault(f"{launch.error.decode()}: {self.name}, at `{statement}`")
        return launch
