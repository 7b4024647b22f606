"""A pickle reader that runs nothing: it imports no module and calls only the functions that its caller lists.

It interprets the opcodes itself, because the standard unpickler can be made to hash for years, overflow the C stack
or allocate gigabytes by a few bytes of input. Any other class or function becomes an inert `Opaque`. Each opcode is
charged the memory that it may take, so both time and memory are bounded by `limits.PICKLE_MEMORY_BYTES`.
"""

from __future__ import annotations

import codecs
import pickle
import struct
from collections import OrderedDict
from collections.abc import Callable, Mapping
from typing import Any

from zeroload.core import limits


class BadPickle(ValueError):
    """The message completes the sentence "Its pickle ..."."""


class ShortPickle(BadPickle):
    """The bytes end before the pickle does."""


class Global:
    """A class or a function, by name only."""

    __slots__ = ("pickled_class",)

    def __init__(self, name: str) -> None:
        self.pickled_class = name

    def __repr__(self) -> str:
        return f"<{self.pickled_class}>"


class UnsafeKey(Global):
    """Takes the place of a key that is not safe to hash."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        super().__init__(f"{getattr(value, 'pickled_class', type(value).__name__)[: limits.KEY_LENGTH]} as a key")
        self.value = value


class Opaque(dict[Any, Any]):
    """An object that we don't rebuild. It keeps what it was made from, and its items if it was a kind of dict."""

    __slots__ = ("args", "pickled_class", "state")

    def __init__(self, name: str, args: tuple[Any, ...] = ()) -> None:
        self.pickled_class = name
        self.args = args
        self.state: Any = None

    def __repr__(self) -> str:
        return f"<{self.pickled_class}>"


def as_key(key: Any, count: int) -> Any:
    """`key` if it is safe to add to a container of `count` items, and otherwise a unique stand-in."""
    return key if limits.is_key(key, count) else UnsafeKey(key)


def _costs() -> list[int]:
    costs = [16] * 256  # A slot on the stack, and then in a container.
    for cost, opcodes in (
        (48, "BININT BININT2 INT LONG LONG1 LONG4 FLOAT BINFLOAT"),
        (72, "PUT BINPUT LONG_BINPUT MEMOIZE MARK TUPLE TUPLE1 TUPLE2 TUPLE3 EMPTY_LIST LIST EMPTY_DICT"),
        (72, "STRING BINSTRING SHORT_BINSTRING UNICODE BINUNICODE SHORT_BINUNICODE BINUNICODE8"),
        (72, "BINBYTES SHORT_BINBYTES BINBYTES8 BYTEARRAY8"),
        (160, "GLOBAL STACK_GLOBAL REDUCE NEWOBJ NEWOBJ_EX INST OBJ BINPERSID PERSID SETITEM SETITEMS"),
        (240, "EMPTY_SET FROZENSET DICT"),
    ):
        for name in opcodes.split():
            costs[getattr(pickle, name)[0]] = cost
    return costs


_COSTS = _costs()
_ITEM_BYTES = 64
_UINT32 = struct.Struct("<I").unpack_from
_INT32 = struct.Struct("<i").unpack_from
_CONSTANTS = {pickle.NONE: None, pickle.NEWTRUE: True, pickle.NEWFALSE: False}


def _text(raw: bytes) -> str:
    return raw.decode("utf-8", "surrogatepass")


def _python2_text(raw: bytes) -> str | bytes:
    try:
        return raw.decode()
    except UnicodeDecodeError:
        return raw


def _long(raw: bytes) -> int | Opaque:
    return int.from_bytes(raw, "little", signed=True) if len(raw) < 256 else Opaque("int of over 255 bytes")


def _decimal(line: bytes) -> int:
    return line == b"01" if line in (b"00", b"01") else int(line.removesuffix(b"L"))


# Opcodes followed by a length of so many bytes, and then that many bytes of value.
_COUNTED: dict[bytes, tuple[int, Callable[[bytes], Any]]] = {
    pickle.SHORT_BINUNICODE: (1, _text),
    pickle.BINUNICODE8: (8, _text),
    pickle.SHORT_BINSTRING: (1, _python2_text),
    pickle.BINSTRING: (4, _python2_text),
    pickle.SHORT_BINBYTES: (1, bytes),
    pickle.BINBYTES: (4, bytes),
    pickle.BINBYTES8: (8, bytes),
    pickle.BYTEARRAY8: (8, lambda raw: Opaque("builtins.bytearray")),
    pickle.LONG1: (1, _long),
    pickle.LONG4: (4, _long),
}
# Opcodes followed by a line of text.
_LINES: dict[bytes, Callable[[bytes], Any]] = {
    pickle.INT: _decimal,
    pickle.LONG: _decimal,
    pickle.FLOAT: float,
    pickle.UNICODE: lambda line: line.decode("raw-unicode-escape"),
    pickle.STRING: lambda line: _python2_text(codecs.escape_decode(line[1:-1])[0]),  # type: ignore[arg-type,unused-ignore]
}


class Unpickler:
    """Reads the pickles in `data`, one for each call of `load`.

    `functions` are the caller's own, by the dotted name that they answer to. `persistent` resolves persistent ids.
    """

    def __init__(
        self, data: bytes, functions: Mapping[str, Callable[..., Any]], persistent: Callable[[Any], Any]
    ) -> None:
        self.position = 0
        self._data = data
        self._persistent = persistent
        self._budget = limits.PICKLE_MEMORY_BYTES
        self._stack: list[Any] = []
        self._marks: list[int] = []
        self._memo: dict[int, Any] = {}
        self._functions: dict[str, Callable[..., Any]] = {
            "collections.OrderedDict": lambda *pairs: OrderedDict(self._dict(*pairs)),
            "builtins.dict": self._dict,
            "builtins.set": self._set,
            "builtins.bytes": lambda *args: Opaque("builtins.bytes", args) if args else b"",
            "copy_reg._reconstructor": self._reconstruct,
            "_codecs.encode": self._encode,
            **functions,
        }

    def close(self) -> None:
        """The functions lead back here, so the pickle and all that it made would stay until Python collects cycles."""
        del self._functions, self._persistent

    def load(self) -> Any:
        for state in (self._stack, self._marks, self._memo):
            state.clear()
        try:
            return self._run()
        except BadPickle:
            raise
        except (IndexError, KeyError, TypeError, ValueError, struct.error) as error:
            # No opcode with a fixed argument is longer than this, so only here can the cause be the end of the data.
            if self.position + 9 > len(self._data):
                raise ShortPickle("ends early") from error
            raise BadPickle(f"is malformed at byte {self.position:,}") from error

    def _run(self) -> Any:
        """The opcodes that describe a tensor are inlined here, most frequent first: they are nearly all the time."""
        data, stack, marks, memo, costs = self._data, self._stack, self._marks, self._memo, _COSTS
        push, at, budget = stack.append, self.position, self._budget
        try:
            while budget >= 0:
                opcode = data[at]
                at += 1
                budget -= costs[opcode]
                if opcode == 0x72:  # LONG_BINPUT
                    memo[_UINT32(data, at)[0]] = stack[-1]
                    at += 4
                elif opcode == 0x68:  # BINGET
                    push(memo[data[at]])
                    at += 1
                elif opcode == 0x4B:  # BININT1
                    push(data[at])
                    at += 1
                elif opcode == 0x4D:  # BININT2
                    push(data[at] | data[at + 1] << 8)
                    at += 2
                elif opcode == 0x28:  # MARK
                    marks.append(len(stack))
                elif opcode == 0x74:  # TUPLE
                    mark = marks.pop()
                    stack[mark:] = [tuple(stack[mark:])]
                elif opcode == 0x58:  # BINUNICODE
                    start = at + 4
                    at = start + _UINT32(data, at)[0]
                    push(data[start:at].decode("utf-8", "surrogatepass") if at < len(data) else None)
                elif opcode == 0x52:  # REDUCE
                    args = stack.pop()
                    self._budget = budget
                    stack[-1] = self.call(stack[-1], args)
                    budget = self._budget
                elif opcode == 0x86:  # TUPLE2
                    stack[-2:] = [(stack[-2], stack[-1])]
                elif opcode == 0x85:  # TUPLE1
                    stack[-1] = (stack[-1],)
                elif opcode == 0x51:  # BINPERSID
                    stack[-1] = self._persistent(stack[-1])
                elif opcode == 0x89:  # NEWFALSE
                    push(False)
                elif opcode == 0x29:  # EMPTY_TUPLE
                    push(())
                elif opcode == 0x4A:  # BININT
                    push(_INT32(data, at)[0])
                    at += 4
                elif opcode == 0x71:  # BINPUT
                    memo[data[at]] = stack[-1]
                    at += 1
                elif opcode == 0x94:  # MEMOIZE
                    memo[len(memo)] = stack[-1]
                elif opcode == 0x2E:  # STOP
                    return stack.pop()
                else:
                    self.position, self._budget = at, budget
                    self._step(data[at - 1 : at])
                    at, budget = self.position, self._budget
        finally:
            self.position, self._budget = at, budget
        raise BadPickle(f"is over the limit of {limits.PICKLE_MEMORY_BYTES // limits.MIB} MiB of objects")

    def _step(self, opcode: bytes) -> None:
        stack = self._stack
        if opcode in _CONSTANTS:
            return stack.append(_CONSTANTS[opcode])
        if opcode in _COUNTED:
            width, decode = _COUNTED[opcode]
            return stack.append(decode(self._take(self._number(width))))
        if opcode in _LINES:
            return stack.append(_LINES[opcode](self._line()))
        match opcode:
            case pickle.EMPTY_DICT:
                stack.append({})
            case pickle.SETITEM:
                value, key = stack.pop(), stack.pop()
                self._update(stack[-1], [key, value])
            case pickle.SETITEMS:
                items = self._since_mark()
                self._update(stack[-1], items)
            case pickle.LONG_BINGET:
                stack.append(self._memo[self._number(4)])
            case pickle.BINFLOAT:
                stack.append(struct.unpack(">d", self._take(8))[0])
            case pickle.EMPTY_LIST:
                stack.append([])
            case pickle.APPEND | pickle.APPENDS | pickle.ADDITEMS:
                items = [stack.pop()] if opcode == pickle.APPEND else self._since_mark()
                self._extend(stack[-1], items)
            case pickle.TUPLE3:
                stack[-3:] = [(stack[-3], stack[-2], stack[-1])]
            case pickle.GLOBAL:
                stack.append(self._global(_text(self._line()), _text(self._line())))
            case pickle.STACK_GLOBAL:
                stack[-2:] = [self._global(stack[-2], stack[-1])]
            case pickle.NEWOBJ:
                stack[-2:] = [self.call(stack[-2], stack[-1])]
            case pickle.NEWOBJ_EX:
                stack[-3:] = [self.call(stack[-3], stack[-2])]
            case pickle.BUILD:
                state = stack.pop()
                if type(stack[-1]) is Opaque:
                    stack[-1].state = state
                elif type(stack[-1]) is OrderedDict and type(state) is dict:
                    vars(stack[-1])["_metadata"] = state.get("_metadata")  # A state dict's one attribute.
            case pickle.PROTO:
                if self._number(1) > 5:
                    raise BadPickle("has a protocol newer than 5")
            case pickle.FRAME:
                self._take(8)
            case pickle.EMPTY_SET:
                stack.append(set())
            case pickle.FROZENSET:
                stack.append(Opaque("builtins.frozenset", (self._since_mark(),)))
            case pickle.LIST:
                stack.append(self._since_mark())
            case pickle.DICT:
                stack.append(self._update({}, self._since_mark()))
            case pickle.INST:
                kind = self._global(_text(self._line()), _text(self._line()))
                stack.append(self.call(kind, tuple(self._since_mark())))
            case pickle.OBJ:
                kind, *args = self._since_mark()
                stack.append(self.call(kind, tuple(args)))
            case pickle.PUT:
                self._memo[int(self._line()[:10])] = stack[-1]
            case pickle.GET:
                stack.append(self._memo[int(self._line()[:10])])
            case pickle.POP:
                (self._marks if self._marks and self._marks[-1] == len(stack) else stack).pop()
            case pickle.POP_MARK:
                self._since_mark()
            case pickle.DUP:
                stack.append(stack[-1])
            case _:
                raise BadPickle(f"has the opcode {opcode!r} at byte {self.position - 1:,}, which no checkpoint uses")

    def call(self, function: Any, args: Any) -> Any:
        if type(args) is not tuple:
            raise TypeError("arguments must be a tuple")
        if type(function) is Global:
            known = self._functions.get(function.pickled_class)
            if known is not None and len(args) <= 16:  # More than any of ours takes; and unpacking copies them.
                return known(*args)
        elif type(function) is not Opaque:
            raise TypeError("not a class or a function")
        return Opaque(function.pickled_class, args)

    def _global(self, module: Any, name: Any) -> Global:
        if type(module) is not str or type(name) is not str or len(module) + len(name) > limits.KEY_LENGTH:
            raise TypeError("not a name")
        self._budget -= len(module) + len(name)
        return Global(f"{'builtins' if module == '__builtin__' else module}.{name}")

    def _dict(self, pairs: Any = ()) -> dict[Any, Any]:
        if not pairs:
            return {}
        pairs = pairs.items() if type(pairs) in (dict, OrderedDict) else pairs
        return self._update({}, [part for key, value in pairs for part in (key, value)])

    def _set(self, items: Any = ()) -> set[Any]:
        return self._extend(set(), list(items))

    def _reconstruct(self, kind: Any, base: Any, value: Any) -> Opaque:
        """Protocols below 2 make every object through this."""
        made = Opaque(kind.pickled_class if type(kind) is Global else "object", (value,))
        return self._update(made, [part for pair in value.items() for part in pair]) if type(value) is dict else made

    def _encode(self, text: Any, encoding: Any) -> bytes | Opaque:
        """Protocols below 3 have no bytes, and spell them as a call of this."""
        if type(text) is not str or encoding != "latin1":
            return Opaque("_codecs.encode")
        self._budget -= len(text)
        return text.encode("latin1")

    def _update(self, target: Any, items: list[Any]) -> Any:
        if not isinstance(target, dict):
            raise TypeError("not a dict")
        self._budget -= _ITEM_BYTES * len(items) // 2
        for key, value in zip(items[::2], items[1::2], strict=True):
            target[as_key(key, len(target))] = value
        return target

    def _extend(self, target: Any, items: list[Any]) -> Any:
        if type(target) is list:
            target.extend(items)
        elif type(target) is set:
            self._budget -= _ITEM_BYTES * len(items)
            for item in items:
                target.add(as_key(item, len(target)))
        elif type(target) is Opaque:  # A kind of list: its tensors are named by position, as in a list.
            self._update(target, [part for pair in enumerate(items, len(target)) for part in pair])
        else:
            raise TypeError("not a list or a set")
        return target

    def _since_mark(self) -> list[Any]:
        mark = self._marks.pop()
        items = self._stack[mark:]
        del self._stack[mark:]
        return items

    def _take(self, length: int) -> bytes:
        start, self.position = self.position, self.position + length
        if self.position > len(self._data):
            raise ShortPickle("ends early")
        return self._data[start : self.position]

    def _number(self, width: int) -> int:
        return int.from_bytes(self._take(width), "little")

    def _line(self) -> bytes:
        end = self._data.find(b"\n", self.position)
        if end < 0:
            raise ShortPickle("ends early")
        return self._take(end + 1 - self.position)[:-1]
