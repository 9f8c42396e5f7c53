"""Parses a kernel's PTX into the instructions that instructions.c executes.

It takes only the forms that are listed here. Any other is an error, and so is one that lets the assembler round as it
likes, such as `add.f32` without `.rn`.
"""

import ctypes
import functools
import re
from typing import NamedTuple

INTEGER, BITS, FLOAT = "[su](?:16|32|64)", "b(?:16|32|64)", "f(?:32|64)"
STORED = f"[bsu]8|{INTEGER}|{BITS}|{FLOAT}"
SPACE, VECTOR = "(?P<space>global|shared|param)", r"(?:\.v(?P<count>[24]))?"

# Each opcode's pattern, its operation in instructions.c, and its operands: d is a register that is written, s a
# register or a constant that is read, D and S are `count` of those, m is an address and l a label.
FORMS = [
    (rf"(add|sub|div|rem|min|max)\.(?P<type>{INTEGER})", "{0}", "dss"),
    (r"(add|min|max)\.(?P<type>[su]16)x2", "{0}_pairs", "dss"),
    (rf"mul\.(?:lo|(?P<wide>wide))\.(?P<type>{INTEGER})", "mul", "dss"),
    (rf"mad\.(?:lo|(?P<wide>wide))\.(?P<type>{INTEGER})", "mad", "dsss"),
    (rf"mul\.hi\.(?P<type>{INTEGER})", "mul_high", "dss"),
    (r"(neg|abs)\.(?P<type>s(?:16|32|64))", "{0}", "ds"),
    (rf"(and|or|xor)\.(?P<type>{BITS}|pred)", "{0}", "dss"),
    (rf"not\.(?P<type>{BITS}|pred)", "not", "ds"),
    (rf"shl\.(?P<type>{BITS})", "shl", "dss"),
    (rf"shr\.(?P<type>{BITS}|{INTEGER})", "shr", "dss"),
    (r"shf\.(l|r)\.(wrap|clamp)\.(?P<type>b32)", "funnel_{0}_{1}", "dsss"),
    (r"bfe\.(?P<type>[su](?:32|64))", "extract", "dsss"),
    (r"bfi\.(?P<type>b(?:32|64))", "insert", "dssss"),
    (r"prmt\.(?P<type>b32)", "permute", "dsss"),
    (rf"(add|sub|mul|div)\.rn\.(?P<type>{FLOAT})", "float_{0}", "dss"),
    (r"fma\.rn\.(?P<type>f64)", "fused_double", "dsss"),  # for sums of exact squares
    (rf"(sqrt|rcp)\.rn\.(?P<type>{FLOAT})", "float_{0}", "ds"),
    (rf"(neg|abs)\.(?P<type>{FLOAT})", "float_{0}", "ds"),
    (rf"(min|max|copysign)\.(?P<type>{FLOAT})", "float_{0}", "dss"),
    (r"(min|max)\.NaN\.(?P<type>f32)", "float_{0}_or_nan", "dss"),
    (rf"setp\.(?P<test>eq|ne)\.(?P<type>{BITS})", "compare", "dss"),
    (rf"setp\.(?P<test>eq|ne|lt|le|gt|ge)\.(?P<type>{INTEGER})", "compare", "dss"),
    (rf"setp\.(?P<test>(?:eq|ne|lt|le|gt|ge)u?|num|nan)\.(?P<type>{FLOAT})", "float_compare", "dss"),
    (rf"selp\.(?P<type>{BITS}|{INTEGER}|{FLOAT})", "select", "dsss"),
    (rf"mov\.(?P<type>{BITS}|{INTEGER}|{FLOAT}|pred)", "move", "ds"),
    (r"pack\.(?P<count>[24])\.(?P<type>b32|b64)", "pack", "dS"),  # `mov` from and to braces
    (r"unpack\.(?P<count>[24])\.(?P<type>b32|b64)", "unpack", "Ds"),
    (rf"cvt\.(?P<result>[su]8|{INTEGER})\.(?P<type>[su]8|{INTEGER})", "move", "ds"),
    (rf"cvt\.rn\.(?P<result>{FLOAT})\.(?P<type>[su]8|{INTEGER})", "to_float", "ds"),
    (r"cvt\.(?P<result>f32|f64)\.(?P<type>f16)", "float_move", "ds"),
    (r"cvt\.(?P<result>f64)\.(?P<type>f32)", "float_move", "ds"),
    (r"cvt\.rn\.(?P<result>f32)\.(?P<type>f64)", "float_move", "ds"),
    (rf"cvt\.rn\.(?P<result>f16)\.(?P<type>{FLOAT})", "float_move", "ds"),
    (r"cvt\.rn\.f16x2\.(?P<type>f32)", "to_halves", "dss"),
    (rf"ld\.{SPACE}{VECTOR}\.(?P<type>{STORED})", "load", "Dm"),
    (rf"st\.(?!param){SPACE}{VECTOR}\.(?P<type>{STORED})", "store", "mS"),
    (r"bra(?:\.uni)?", "branch", "l"),
    (r"ret", "exit", ""),
    (r"bar\.sync", "barrier", "s"),
    (r"bar\.warp\.sync", "sync_warp", "s"),
    (r"shfl\.sync\.bfly\.(?P<type>b32)", "shuffle", "dssss"),
]

LESS, EQUAL, GREATER, UNORDERED = 1, 2, 4, 8
TESTS = {"lt": LESS, "eq": EQUAL, "gt": GREATER, "le": LESS | EQUAL, "ge": GREATER | EQUAL, "ne": LESS | GREATER}
TESTS |= {f"{name}u": outcomes | UNORDERED for name, outcomes in TESTS.items()}
TESTS |= {"num": LESS | EQUAL | GREATER, "nan": UNORDERED}
SPACES = ("global", "shared", "param")

RUBBISH = 0xA5A5A5A5A5A5A5A5  # in a register that has not been written
MODULE = re.compile(
    r"\s*\.version \d+\.\d+\s+\.target sm_(?P<target>\d+)\s+\.address_size 64"
    r"\s+\.visible \.entry (?P<name>\w+)\((?P<parameters>[^)]*)\)\s*\{(?P<body>.*)\}\s*",
    re.DOTALL,
)
SCALAR = re.compile(r"\.param \.[ub]64(?: \.ptr \.global \.align \d+)? (\w+)")
ARRAY = re.compile(r"\.(param|shared) \.align 8 \.b8 ([\w$]+)\[(\d+)\]")
REGISTERS = re.compile(r"\.reg \.(?:pred|b16|b32|b64|f32|f64)\s+(%?[a-z]+)(?:<(\d+)>)?")
STATEMENT = re.compile(r"(?:@(!?)(%\w+)\s+)?([a-z][\w.]*)(?:\s+(.*))?", re.DOTALL)
OPERAND = re.compile(r"\{[^{}]*\}|[^,\s]+")
ADDRESS = re.compile(r"\[([%\w$]+)(?:\+(-?\d+))?\]")


class Unsupported(Exception):
    """PTX that is malformed, or that the simulator does not know."""


class Type(ctypes.Structure):
    _fields_ = (("bits", ctypes.c_uint8), ("is_signed", ctypes.c_uint8))


class Instruction(ctypes.Structure):
    """As in instructions.c."""

    _fields_ = (
        *((name, ctypes.c_uint8) for name in ("operation", "count", "space", "test", "negated")),
        *((name, Type) for name in ("type", "result")),
        ("guard", ctypes.c_int32),
        ("operands", ctypes.c_int32 * 6),
    )


class Program(NamedTuple):
    name: str
    target: int  # the architecture, such as 90
    sizes: list[int]  # of the parameters, in bytes
    shared_bytes: int
    registers: list[int]  # what each thread starts with. Constants are registers too
    instructions: ctypes.Array
    texts: list[str]  # of the instructions


def parse(text, operations):
    """`operations` has the names of those in instructions.c, in order."""
    module = MODULE.fullmatch(re.sub(r"//.*", "", text))
    if not module:
        raise Unsupported("the simulator takes a module of one kernel, with no functions, variables or attributes")
    parser = Parser(operations)
    for parameter in filter(None, map(str.strip, module["parameters"].split(","))):
        parser.add_parameter(parameter)
    # LLVM opens a scope only to declare a register for the unwanted half of a value.
    body = re.sub(r"\{\s*(\.reg [^;]*;[^;]*;)\s*\}", r"\1", module["body"])
    statements = filter(None, map(str.strip, re.sub(r"(\$\w+:)", r"\1;", body).split(";")))
    texts = [*(statement for statement in statements if not parser.declares(statement)), "ret"]
    instructions = (Instruction * len(texts))(*map(parser.instruction, texts))
    name, target = module["name"], int(module["target"])
    return Program(name, target, parser.sizes, parser.shared_bytes, parser.registers, instructions, texts)


@functools.cache
def decode(opcode):
    """Its operation, its operands' letters, and the fields of an `Instruction` that follow from the opcode."""
    for pattern, operation, letters in FORMS:
        if found := re.fullmatch(pattern, opcode):
            parts = {name: part for name, part in found.groupdict().items() if part}
            kind = parts.get("type", "b32")
            result = type_named(parts.get("result", kind))
            result.bits *= 2 if "wide" in parts else 1
            fields = {"type": type_named(kind), "result": result, "count": int(parts.get("count", 1))}
            fields |= {"space": SPACES.index(parts.get("space", "global")), "test": TESTS.get(parts.get("test"), 0)}
            return operation.format(*found.groups()), letters, fields
    raise Unsupported(f"the simulator does not know the instruction {opcode}")


def type_named(name):
    return Type(1 if name == "pred" else int(name[1:]), name[0] == "s")


class Parser:
    """Holds a kernel's declarations, and gives each operand the number of a register."""

    def __init__(self, operations):
        self.sizes, self.shared_bytes, self.registers = [], 0, [0, 0]
        self._operations = {name: number for number, name in enumerate(operations)}
        self._numbers = {"%tid.x": 0, "%ctaid.x": 1}  # threads.c fills these in
        self._writable, self._addresses, self._labels = {"_"}, {}, {}
        self._length = 0  # instructions so far

    def add_parameter(self, text):
        if scalar := SCALAR.fullmatch(text):
            name, size = scalar[1], 8
        elif (array := ARRAY.fullmatch(text)) and array[1] == "param" and int(array[3]) % 8 == 0:
            name, size = array[2], int(array[3])
        else:
            raise Unsupported(f"the simulator does not know the parameter {text}")
        self._addresses[name] = sum(self.sizes)
        self.sizes.append(size)

    def declares(self, statement):
        """Notes a declaration or a label. Returns False for an instruction."""
        if statement.endswith(":"):
            self._labels[statement[:-1]] = self._length
        elif not statement.startswith("."):
            self._length += 1
            return False
        elif registers := REGISTERS.fullmatch(statement):
            stem, count = registers.groups()
            self._writable.update([f"{stem}{number}" for number in range(int(count))] if count else [stem])
        elif (array := ARRAY.fullmatch(statement)) and array[1] == "shared":
            self._addresses[array[2]] = self.shared_bytes
            self.shared_bytes += -(-int(array[3]) // 8) * 8
        elif statement != '.pragma "nounroll"':
            raise Unsupported(f"the simulator does not know the directive {statement}")
        return True

    def instruction(self, text):
        try:
            if not (found := STATEMENT.fullmatch(text)):
                raise Unsupported("this is no instruction")
            negated, guard, opcode, rest = found.groups()
            operands = OPERAND.findall(rest or "")
            if opcode.startswith("mov.") and "{" in text:
                opcode = f"{'unpack' if rest.startswith('{') else 'pack'}.{rest.count(',')}{opcode[3:]}"
            operation, letters, fields = decode(opcode)
            if len(operands) != len(letters):
                raise Unsupported(f"it takes {len(letters)} operands")
            # An address comes first, so that a load and a store have theirs in the same place.
            pairs = sorted(zip(letters, operands, strict=True), key=lambda pair: pair[0] != "m")
            numbers = tuple(number for pair in pairs for number in self._operand(*pair, fields["count"]))
            fields = fields | {"negated": bool(negated), "guard": self._read(guard or "1"), "operands": numbers}
            return Instruction(operation=self._operations[operation], **fields)
        except Unsupported as error:
            raise Unsupported(f"{error}, in: {text}") from None

    def _operand(self, letter, text, count):
        if letter == "l":
            if text not in self._labels:
                raise Unsupported(f"there is no label {text}")
            return [self._labels[text]]
        if letter == "m":
            if not (address := ADDRESS.fullmatch(text)):
                raise Unsupported(f"{text} is no address")
            return [self._read(address[1]), self._read(address[2] or "0")]
        names = [name.strip() for name in text.strip("{}").split(",")]
        if len(names) != (count if letter.isupper() else 1):
            raise Unsupported(f"{text} has the wrong number of values")
        if letter in "dD" and not self._writable.issuperset(names):
            raise Unsupported(f"{text} is no declared register")
        return map(self._read, names)

    def _read(self, name):
        if name not in self._numbers:
            self.registers.append(self._first_value(name) % 2**64)
            self._numbers[name] = len(self.registers) - 1
        return self._numbers[name]

    def _first_value(self, name):
        if name in self._writable:
            return RUBBISH
        if name in self._addresses:
            return self._addresses[name]
        if re.fullmatch(r"0f[0-9A-F]{8}|0d[0-9A-F]{16}", name):
            return int(name[2:], 16)
        if re.fullmatch(r"-?(0x[0-9A-Fa-f]+|0|[1-9]\d*)U?", name):
            return int(name.rstrip("U"), 0)
        raise Unsupported(f"{name} is no declared register, variable or constant")
