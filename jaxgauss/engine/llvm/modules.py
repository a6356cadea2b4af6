"""From the text of generated code to a module of LLVM's."""

from typing import Any

import llvmlite.binding as llvm


def parsed(text: str, machine: Any) -> Any:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    module.verify()
    return module
