"""Last words for a process whose mapped file is cut short, as by `cp` onto a store.

Python cannot handle SIGBUS: its handlers run only after the faulting instruction, which faults
again. So the handler is two calls in machine code, `write` and `_exit`.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

CAUSE = (
    "A file that it had mapped was overwritten in place or cut short, or its disk has failed. "
    "Replace a store with `halograph import --overwrite` or by renaming, never by copying onto it."
)


@contextmanager
def explained(store: Path) -> Iterator[None]:
    """Within it, SIGBUS ends the process with a message that names the store."""
    if threading.current_thread() is not threading.main_thread():  # As under Ray.
        yield
        return
    message = os.fsencode(f"Error: a bus error ended a worker that read {store}. {CAUSE}\n")
    engine = _compile(message)
    handler = ctypes.c_void_p(engine.get_function_address("last_words"))
    previous = signal.getsignal(signal.SIGBUS)
    ctypes.CDLL(None).signal(signal.SIGBUS, handler)
    try:
        yield
    finally:
        signal.signal(signal.SIGBUS, previous or signal.SIG_DFL)


def _compile(message: bytes) -> Any:
    """The engine that holds the handler's code, which `message` must outlive."""
    from llvmlite import binding, ir  # Numba's. A parent that only starts workers needs neither.

    module, number, word = ir.Module(), ir.IntType(32), ir.IntType(64)
    write = ir.Function(module, ir.FunctionType(word, [number, word, word]), "write")
    leave = ir.Function(module, ir.FunctionType(ir.VoidType(), [number]), "_exit")
    handler = ir.Function(module, leave.function_type, "last_words")
    code = ir.IRBuilder(handler.append_basic_block())
    address = ctypes.cast(ctypes.c_char_p(message), ctypes.c_void_p).value
    code.call(write, [number(2), word(address), word(len(message))])
    code.call(leave, [number(1)])
    code.ret_void()
    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_default_triple().create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(str(module)), machine)
    engine.finalize_object()
    return engine
