"""Following the data through a forward pass.

A function mode sees every op and keeps a tag on each tensor that names the layers it came from, so
edges exist through frozen and detached layers too. Each module's call is wrapped, to supply the names.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import filterfalse
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from initcheck import progress
from initcheck.probe import bounds, kernels, masks, ops, roles
from initcheck.probe.anatomy import Anatomy, holds
from initcheck.probe.frames import Frame, formula_role, is_formula
from initcheck.probe.graph import UNKNOWN, WITHIN_ATTENTION, Graph, Tag, merged
from initcheck.probe.leak import mixes_samples
from initcheck.probe.roles import Call, Meaning
from initcheck.probe.state import Undo
from initcheck.probe.tensors import floats_in, is_float, is_transformed, tensors_among, tensors_in
from initcheck.record import Mixing, Role, Traits, Use

_POINTWISE: tuple[Role, ...] = ("activation", "sum", "product", "gain", "adjust", "norm", "pool")
_ASIDE: tuple[Role, Traits] = ("aside", Traits())
_JOB_RANK = {"other": 1}
# Where `Module.compile` puts its stand-in for a call. It costs far less than two hooks, and copies leave it out.
_CALL = "_compiled_call_impl"


class Tracer(TorchFunctionMode):
    def __init__(self, anatomy: Anatomy, graph: Graph, undo: Undo) -> None:
        super().__init__()
        self.anatomy, self.graph, self.undo = anatomy, graph, undo
        self.stack: list[Frame] = []
        self.uses: dict[str, Use] = {}
        self.densities: dict[str, Tensor] = {}  # of the masks on weights
        self.touches: dict[str, int] = {}
        self.touched_without_grad: set[str] = set()
        self.buffers_read: dict[str, int] = {}  # name: the position of the next layer
        self.strangers: dict[int, tuple[Tensor, str]] = {}
        self.differentiated: set[int] = set()  # those of the strangers that autograd has followed
        self.losses: list[tuple[Call, int | None]] = []
        self.choosers: set[int] = set()
        self.detached: set[int] = set()
        self.suspects: list[tuple[str, Mixing]] = []
        self._guarded: set[tuple] = set()

    @contextmanager
    def following(self) -> Iterator[None]:
        """Use it within `running`, which puts back the attributes that it drops."""
        tables = []
        try:
            for name, module in self.anatomy.modules.items():
                if ".parametrizations" not in f".{name}":
                    tables.append(vars(module))
                    tables[-1][_CALL] = partial(self._call, name, bool(name) and is_formula(module), module)
                    if isinstance(module, nn.DataParallel):  # its threads could not be followed
                        module.device_ids = []
            with self, kernels.watched(self._after_kernel):
                yield
        finally:
            for table in tables:
                table.pop(_CALL, None)

    def tag_of(self, tensor: Tensor) -> Tag:
        tag = self.graph.tag_of(tensor)
        if tag is None:
            tag = self._first_sight(tensor)
            # FSDP handles a gathered weight before it puts it in its module, so an unknown one is looked for again.
            unplaced = self.anatomy.distributed and isinstance(tensor, nn.Parameter) and not tag.parameters
            if tag is not UNKNOWN and not unplaced:
                self.graph.tag(tensor, tag)
        return tag

    def settle(self, tensor: Tensor, name: str) -> int | None:
        """The layer that holds this tensor's values, made now if there is none."""
        tag = self.tag_of(tensor)
        if not tag.exact and (tag.parents or tag.from_input):
            self.graph.add(tensor, tag, module=self._here, op=name, role="other")
            tag = self.tag_of(tensor)
        return tag.parents[0] if tag.exact else None

    def __torch_function__(self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None) -> Any:
        kwargs = kwargs or {}
        op, writes = ops.identify(func)
        if op in ops.QUERIES or op in ops.SHAPE_ONLY:
            return func(*args, **kwargs)
        found = args[:1] if op in ops.FIRST_ONLY else tensors_among(args, kwargs)
        operands = [] if is_transformed() else [(tensor, self.tag_of(tensor)) for tensor in found]
        for tensor in ops.written_by(op, writes, args, kwargs):
            self._keep_before_write(tensor, op)
        if op != "batch_norm" and found and (found[0].ndim or len(found) > 1):  # not for a norm's step counter
            self.graph.meter.catch_up()
        if op in bounds.ASSERTING and operands:
            self._guard(op, args, kwargs, operands)
        result = func(*args, **kwargs)
        outputs = [args[0]] if op == "setitem" else tensors_in(result)
        if op == "broadcast_tensors" and len(outputs) == len(operands):  # as every distribution does to its arguments
            for operand, output in zip(operands, outputs, strict=True):
                if output is not operand[0]:
                    self._follow(Call("expand", (operand[0],), {}, [operand], output), [output], writes=False)
        elif outputs and operands:
            self._follow(Call(op, args, kwargs, operands, outputs[0]), outputs, writes)
        if op in ops.RANDOM and self.stack:
            self.stack[-1].random = True
        return result

    @property
    def _here(self) -> str:
        return self.stack[-1].name if self.stack else ""

    def _guard(self, op: str, args: tuple, kwargs: dict, operands: list[tuple[Tensor, Tag]]) -> None:
        """What each block does alike is looked at once, unless it is given the batch itself."""
        if not operands[0][0].is_cpu:
            like = (op, *(tensor.shape for tensor, _ in operands))
            if like not in self._guarded or not self.stack or any(t.from_input and not t.parents for _, t in operands):
                self._guarded.add(like)
                bounds.require_in_bounds(op, [tensor for tensor, _ in operands], args, kwargs)

    def _first_sight(self, tensor: Tensor) -> Tag:
        name = self.anatomy.first_name.get(id(tensor))
        if name is None and isinstance(tensor, nn.Parameter):
            name = self.anatomy.locate(tensor, self._here)
        if name in self.anatomy.parameters:
            self.strangers.pop(id(tensor), None)
            return Tag(parameters=(name,))
        if name is not None:
            self.buffers_read.setdefault(name, len(self.graph.nodes))
        elif tensor.requires_grad and tensor.is_leaf:
            self.undo.keep_grad(tensor)
            if self.stack and (isinstance(tensor, nn.Parameter) or self._is_attribute(tensor)):
                self.strangers[id(tensor)] = (tensor, self._here)
            return Tag(parameters=())
        elif tensor.requires_grad and self._is_attribute(tensor) and (root := _made_from(tensor)) is not None:
            if id(root) not in self.anatomy.first_name:  # as `nn.Parameter(...) * 0.1` leaves it
                self.undo.keep_grad(root)
                self.strangers[id(tensor)] = (tensor, self._here)
        elif tensor.requires_grad and self.graph.nodes:  # from code that a function mode cannot see
            base = None if tensor._base is None else self.graph.tag_of(tensor._base)
            return base or Tag((len(self.graph.nodes) - 1,), from_input=True, bent=True)
        return UNKNOWN

    def _after_kernel(self, name: str, args: tuple, result: Any) -> None:
        """Follows a custom autograd function as one op, unless the ops inside it could be seen."""
        with torch._C.DisableTorchFunction():
            outputs = [] if is_transformed() else floats_in(result)
            unseen = [t for t in outputs if not any(x is not None and self.graph.tag_of(x) for x in (t, t._base))]
            given = [(tensor, self.tag_of(tensor)) for tensor in (tensors_among(args, {}) if unseen else ())]
            # What a kernel does with a weight matrix stays hidden.
            operands = [(t, tag) for t, tag in given if not (tag.parameters and roles.is_matrix(t))]
            source = merged([tag for _, tag in operands])
            if source.parents or source.from_input:
                for tensor in unseen[1:]:  # such as the stream beside a norm's output
                    self.graph.tag(tensor, source._replace(parameters=(), bent=True))
                plain = len(operands) == len(given)
                self._follow(Call(name if plain else "apply", args, {}, operands, unseen[0]), unseen[:1], writes=False)

    def _is_attribute(self, tensor: Tensor) -> bool:
        """Of the module that is running, also within a list or dict."""
        attributes = vars(self.stack[-1].module) if self.stack else {}
        return any(holds(value, tensor) for name, value in attributes.items() if name not in ("_modules", "_buffers"))

    def _keep_before_write(self, tensor: Tensor, op: str) -> None:
        tag = self.tag_of(tensor)
        for name in tag.parameters:
            self.graph.meter.settle()
            self.undo.keep_values(self.anatomy.parameters[name])
        # The statistics of a BatchNorm in the loss. Nothing else out there: FSDP's buffers get freed.
        if tag is UNKNOWN and not self.stack and (op == "batch_norm" or not tensor.ndim):
            self.undo.keep_values(tensor)

    def _follow(self, call: Call, outputs: list[Tensor], writes: bool) -> None:
        graph, op, output = self.graph, call.op, call.output
        source = merged([tag for _, tag in call.operands])
        if source.parameters:
            self._count(call)
        if self.strangers and output.grad_fn is not None:
            self.differentiated.update(id(tensor) for tensor, _ in call.operands if id(tensor) in self.strangers)
        if not (source.parents or source.from_input or op in ops.LOOKUPS):
            if source.parameters:
                self._follow_weights(call, outputs, source)
            return
        if op in ("detach", "data"):
            self.detached.update(source.parents)
        if op in ops.SAME_VALUES or op in ops.SELECTIONS:
            tag = call.operands[0][1] if op in ops.SAME_VALUES else source._replace(parameters=())
            for tensor in outputs:
                graph.tag(tensor, tag)
            if op not in ops.RESHAPES and not source.parameters:
                return
        elif op in ops.LOSSES:
            kept = call if output.ndim else call._replace(output=output.detach().clone())  # `loss += ...` may follow
            self.losses.append((kept, self.settle(call.operands[0][0], "output")))
            graph.tag(output, merged([self.tag_of(tensor) for tensor, _ in call.operands]))
            return
        elif op in ops.CHOICES:
            self.choosers.update(source.parents)
        if self.stack and (how := mixes_samples(call, graph.batch)):
            self.suspects.append((self._here, how))
        if op not in ops.SAME_VALUES:
            self._interpret(call, outputs, source)
        if source.parents and graph.is_raw(source.parents):
            # A mask or an index made from the batch is as good as one given with it, and no way round the layers.
            for tensor in filterfalse(is_float, outputs):
                graph.tag(tensor, Tag(from_input=source.from_input))
        if writes and output._base is not None:
            base = graph.tag_of(output._base) or UNKNOWN
            graph.tag(output._base, merged([base, self.tag_of(output)])._replace(parameters=base.parameters))

    def _follow_weights(self, call: Call, outputs: list[Tensor], source: Tag) -> None:
        """Through an op on parameters and constants alone."""
        tag = Tag(parameters=source.parameters, bent=True)
        if call.op in ops.SAME_VALUES or call.op in ops.SELECTIONS:
            tag = tag._replace(bent=source.bent, mark=source.mark)
        elif (mask := masks.mask_in(call)) is not None:
            tag = tag._replace(mark="masked")
            if source.parameters[0] not in self.densities:
                self.densities[source.parameters[0]] = masks.density(mask, call)
        for tensor in outputs:
            if tensor is not call.operands[0][0]:
                self.graph.tag(tensor, tag)

    def _interpret(self, call: Call, outputs: list[Tensor], source: Tag) -> None:
        graph, output = self.graph, call.output
        meaning = roles.meaning(call, graph) if output.numel() else Meaning()
        frame = self.stack[-1] if self.stack else None
        role = meaning.role
        within_attention = source.mark in WITHIN_ATTENTION
        if frame and frame.formula and role in (*_POINTWISE, None) and call.op not in ops.NORMS:
            frame.inner.append((call.op, meaning))
            role = None
        elif frame is None or (within_attention and role in ("sum", "product", "gain", "dropout", "pool")):
            role = None
        if role and output.ndim and is_float(output):
            node = graph.add(
                output,
                source,
                module=self._here,
                op=call.op,
                role=role,
                parameters=source.parameters,
                traits=meaning.traits,
            )
            node.pending |= meaning.pending
            tag = Tag((len(graph.nodes) - 1,), source.from_input)
            outputs = outputs[1:]
        elif output is call.operands[0][0] and call.op in ops.DROPOUTS:
            return
        else:
            bent = source.bent or not meaning.linear or meaning.role == "activation"
            tag = Tag(source.parents, source.from_input, False, (), bent, meaning.mark or source.mark)
        for tensor in outputs:
            graph.tag(tensor, tag)
        self._note_uses(meaning, tag.parents[-1] if tag.parents else None)

    def _note_uses(self, meaning: Meaning, layer: int | None) -> None:
        for tag, use in meaning.uses:
            for name in tag.parameters:
                if name not in self.uses or _JOB_RANK.get(use.job, 2) > _JOB_RANK.get(self.uses[name].job, 2):
                    part = tag.bent and use.job == "matrix" and not self._is_the_matrix(name, tag)
                    masked = tag.mark == "masked" and use.job == "matrix"
                    used = Use(use.job, layer, *use[2:5], not tag.bent, masked)
                    self.uses[name] = Use("other", layer) if part else used

    def _is_the_matrix(self, name: str, weight: Tag) -> bool:
        """Weight norm's lengths are not, and neither is any one of a mean and a noise scale."""
        return [other for other in weight.parameters if roles.is_matrix(self.anatomy.parameters[other])] == [name]

    def _count(self, call: Call) -> None:
        for tensor, tag in call.operands:
            if isinstance(tensor, nn.Parameter):
                for name in tag.parameters:
                    self.touches[name] = self.touches.get(name, 0) + 1
                if not torch.is_grad_enabled():
                    self.touched_without_grad.update(tag.parameters)

    def _call(self, name: str, formula: bool, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if is_transformed():
            return module._call_impl(*args, **kwargs)
        progress.update("forward pass, at", name)
        with torch._C.DisableTorchFunction():
            inputs = [(t.shape, self.tag_of(t)) for t in tensors_among(args, kwargs)]
        frame, depth = Frame(name, module, inputs, len(self.graph.nodes), formula), len(self.stack)
        self.stack.append(frame)
        result = module._call_impl(*args, **kwargs)
        with torch._C.DisableTorchFunction():
            if outputs := floats_in(result):
                self._name_output(frame, outputs[0])
        del self.stack[depth:]  # also the frame of a child whose exception the model caught
        return result

    def _name_output(self, frame: Frame, output: Tensor) -> None:
        graph, module = self.graph, frame.module
        tag = graph.tag_of(output)
        leaf = not module._modules or set(module._modules) == {"parametrizations"}
        if tag is None and leaf and output.grad_fn is not None:  # made by code that a function mode cannot see
            tag = merged([tag for _, tag in frame.inputs])._replace(parameters=(), bent=True)
        if tag is None or not (frame.name or leaf):
            return
        if tag.exact and tag.parents[0] >= frame.first_node:
            node = graph.nodes[tag.parents[0]]
            if not node.reading.awaits_gradient:  # within a custom autograd function it had none yet
                graph.await_gradient(output, node.reading)
            only = len(graph.nodes) == frame.first_node + 1
            if node.module != frame.name or (node.role == "activation" and not only):
                return
        elif leaf and (tag.parents or tag.from_input):
            aside = tag.exact or tag.mark in WITHIN_ATTENTION
            role, traits = _ASIDE if aside else formula_role(frame, output)
            uses = [pair for _, meaning in frame.inner for pair in meaning.uses]
            names = tuple(dict.fromkeys(name for used, _ in uses for name in used.parameters))
            node = graph.add(output, tag, module=frame.name, op="output", role=role, parameters=names, traits=traits)
            if role == "sum":
                node.pending |= next((meaning.pending for _, meaning in frame.inner if meaning.pending), {})
            for name in names:
                self.uses[name] = self.uses[name]._replace(layer=len(graph.nodes) - 1)
        else:
            return
        node.kind = type(module).__name__.removeprefix("FSDP" if self.anatomy.distributed else "")
        node.name = node.reading.name = frame.name or node.kind


def _made_from(tensor: Tensor) -> Tensor | None:
    """The parameter that a short chain of one-input ops made this tensor from."""
    node = tensor.grad_fn
    for _ in range(4):
        if node is None or hasattr(node, "variable"):
            break
        node = node.next_functions[0][0]
    return getattr(node, "variable", None)
