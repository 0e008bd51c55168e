"""A model as a Python file and a weights file that need nothing but torch and safetensors."""

import logging
import runpy
import textwrap
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor, nn

from robvib.utils.errors import RobvibError, format_error
from robvib.utils.tensorfile import encode_safetensors
from robvib.utils.torch_compat import export_with_real_tensors

SCALAR_READS = ("aten.item.default", "aten._local_scalar_dense.default")
TEMPLATE = '''"""Images in [0, 1] to logits. Needs only torch and safetensors."""

from math import inf, nan  # noqa: F401
from pathlib import Path

import torch
from safetensors.torch import load_file

NAMES = {names!r}


class Model(torch.nn.Module):
    def __init__(self, weights):
        super().__init__()
        for name in NAMES:
            if name.startswith("p_"):
                self.register_parameter(name, torch.nn.Parameter(weights[name]))
            else:
                self.register_buffer(name, weights[name])

    def forward(self, x):
        return self.layers(*(getattr(self, name) for name in NAMES), x)[0]

{layers}


def load(path=Path(__file__).with_name("weights.safetensors")):
    return Model(load_file(path)).eval()
'''


def _export_program(module: nn.Module, x: Tensor) -> torch.export.ExportedProgram:
    # Real values decide a branch on a tensor, such as `Normalize`'s check that no std is 0.
    # `draft_export` does the same, but prints a report and writes a log file.
    shape_logger = logging.getLogger("torch.fx.experimental.symbolic_shapes")
    was_disabled, shape_logger.disabled = shape_logger.disabled, True
    try:
        with export_with_real_tensors():
            dynamic_shapes = ({0: torch.export.Dim.DYNAMIC},)
            program = torch.export.export(module, (x,), dynamic_shapes=dynamic_shapes)
    except Exception as error:
        raise RobvibError(
            f"torch.export cannot write this model out: {format_error(error)}"
        ) from error
    finally:
        shape_logger.disabled = was_disabled
    if _branches_on_input(program):
        raise RobvibError(
            "the model has an `if` or `assert` on values computed from its input, and torch.export "
            "records only one branch; use torch.where, or remove the check"
        )
    return program


def _branches_on_input(program: torch.export.ExportedProgram) -> bool:
    """A recorded branch becomes an assertion on a scalar that was read from a tensor."""
    from_input, from_scalar = set(program.graph_signature.user_inputs), set[str]()
    for node in program.graph.nodes:
        sources, operation = {source.name for source in node.all_input_nodes}, str(node.target)
        if sources & from_input and operation != "aten.sym_size.int":
            from_input.add(node.name)
        if sources & from_scalar or (node.name in from_input and operation in SCALAR_READS):
            from_scalar.add(node.name)
        if node.name in from_scalar and operation == "aten._assert_scalar.default":
            return True
    return False


def export_model(module: nn.Module, x: Tensor) -> dict[str, bytes]:
    """Return the contents of `model.py` and `weights.safetensors`, verified on the batch `x`."""
    program = _export_program(module, x)
    values = {**program.state_dict, **program.constants}
    weights = {
        spec.arg.name: values[spec.target]
        for spec in program.graph_signature.input_specs
        if spec.target is not None
    }
    code = program.graph_module.code.strip().replace("def forward(", "def layers(", 1)
    # Tensors that the model creates must follow its input to whatever device that is on.
    image = program.graph_signature.user_inputs[0]
    code = code.replace("device(type='cpu')", "on")
    code = code.replace("):\n", f"):\n    on = {image}.device\n", 1)
    source = TEMPLATE.format(names=list(weights), layers=textwrap.indent(code, "    "))
    files = {"weights.safetensors": encode_safetensors(weights), "model.py": source.encode()}

    with TemporaryDirectory() as directory, torch.no_grad():
        for name, content in files.items():
            Path(directory, name).write_bytes(content)
        try:
            reloaded = runpy.run_path(f"{directory}/model.py")["load"]()
            is_equal = all(torch.allclose(reloaded(b), module(b), atol=1e-4) for b in (x, x[:1]))
        except Exception as error:
            raise RobvibError(f"the exported model does not run: {format_error(error)}") from error
    if not is_equal:
        raise RobvibError("the exported model gives other outputs than the original")
    return files
