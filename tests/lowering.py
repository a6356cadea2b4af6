"""Programs lowered for CUDA, which needs no card."""

import re

import jax


def for_cuda(function, *arguments):
    return jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",)).as_text()


def usual_path(function, *arguments):
    """The names of the operations that a CUDA program runs outside its conditional branches."""
    lowered = jax.jit(function).trace(*arguments).lower(lowering_platforms=("cuda",))
    functions = {str(f.sym_name).strip('"'): f for f in lowered.compiler_ir().body}

    def names(operation):
        yield operation.name
        if operation.name == "func.call":
            yield from names(functions[operation.attributes["callee"].value].operation)
        for region in operation.regions if operation.name != "stablehlo.case" else []:
            for block in region:
                for inner in block:
                    yield from names(inner.operation)

    return set(names(functions["main"].operation))


def exact_products(text):
    """The matrix products of a program, none of which may run in TF32."""
    products = re.findall(r"stablehlo\.dot_general.*", text)
    assert all("precision = [HIGHEST, HIGHEST]" in line for line in products)
    return products
