"""Rewrites an env's methods, and the functions that they call, into functions of a record that numba can compile.

Lines keep their numbers, so that an error names the user's own.
"""

import ast
import builtins
import inspect
import random
import textwrap
from collections import namedtuple
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any, NoReturn

import gymnasium as gym
import numba
import numpy as np

from pipeline.envs.batched.compiled import operations
from pipeline.envs.batched.compiled.fields import GENERATOR
from pipeline.envs.batched.compiled.generator import generator_at
from pipeline.envs.wrappers import AnyEnv
from pipeline.kernel.errors import ConfigError

_OPTIONS: dict[str, Any] = {"boundscheck": True, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_UNKNOWN = object()
_RESET_ARGUMENTS = ("seed", "options")
_KNOWN_TO_NUMBA = ("numpy", "numba", "math", "builtins", "operator", "cmath")


class NotCompilable(ConfigError):
    """An env that can't be compiled."""


def refuse(place: str, problem: str) -> NoReturn:
    raise NotCompilable(f"env.type: batched can't compile {place}: {problem}.\nMend that, or use env.type=serial.")


def part_name(key: object) -> str:
    """Return the attribute under which compiled code keeps a dict's entry."""
    return f"k{str(key).encode().hex()}"


def compiled(function: Callable[..., object]) -> Callable[..., Any]:
    dispatcher: Callable[..., Any] = numba.njit(**_OPTIONS)(function)
    return dispatcher


def assigned_attributes(kind: type) -> set[str]:
    """Name the attributes that a class's methods, other than its constructor, assign to or assign a part of."""
    names = set()
    for name, function in inspect.getmembers(kind, inspect.isfunction):
        with suppress(NotCompilable):
            for node in ast.walk(_parsed(function)) if name != "__init__" else ():
                if isinstance(getattr(node, "ctx", None), ast.Store):
                    names |= {each.attr for each in ast.walk(node) if isinstance(each, ast.Attribute)}
    return names


class Rewriter:
    """Turns the methods of `env` into functions of a `record`.

    Attributes:
        ingredients: All the source and the constants that have gone into those, by which compiled code is cached.
        spellings: For the name of each constant, how the source has it.
    """

    def __init__(self, env: AnyEnv, record: np.dtype[Any]) -> None:
        self.env, self.record = env, record
        self.ingredients: list[bytes] = [str(record).encode()]
        self.spellings: dict[str, str] = {}
        self._done: dict[FunctionType, Callable[..., Any] | None] = {}

    @property
    def functions(self) -> list[Any]:
        """All that have been rewritten, as numba's dispatchers."""
        return list(self._done.values())

    def method(self, name: str) -> Callable[..., Any]:
        return self.function(inspect.getattr_static(type(self.env), name), is_method=True)

    def function(self, function: FunctionType, *, is_method: bool) -> Callable[..., Any]:
        function = inspect.unwrap(function)
        if function not in self._done:
            self._done[function] = None
            self._done[function] = _OneFunction(self, function, is_method).result()
        return self._done[function] or refuse(function.__qualname__, "it calls itself")


class _OneFunction(ast.NodeTransformer):
    """Every name that is not local is replaced by its present value, which numba treats as a constant."""

    def __init__(self, rewriter: Rewriter, function: FunctionType, is_method: bool) -> None:
        self._rewriter, self._function, self._tree = rewriter, function, _parsed(function)
        self._self = self._tree.args.args[0].arg if is_method else None
        self._is_reset = is_method and function.__name__ == "reset"
        self._fields = rewriter.record.names or ()
        self._constants: dict[str, object] = {}
        self._outer = vars(builtins) | function.__globals__ | inspect.getclosurevars(function).nonlocals  # type: ignore[operator]
        self._locals = {node.arg for node in ast.walk(self._tree) if isinstance(node, ast.arg)}
        self._locals |= {each.id for each in ast.walk(self._tree) if isinstance(each, ast.Name) and not _is_load(each)}
        if self._is_reset:
            self._locals -= set(_RESET_ARGUMENTS)
            self._outer |= dict.fromkeys(_RESET_ARGUMENTS)

    def result(self) -> Callable[..., Any]:
        tree, parameters = self._tree, inspect.signature(self._function).parameters.values()
        kept = (
            list(parameters)[:1] if self._is_reset else [each for each in parameters if each.kind != each.VAR_KEYWORD]
        )
        defaults = [self._constant(each.default, tree) for each in kept if each.default is not each.empty]
        tree.args = ast.arguments([], [ast.arg(each.name) for each in kept], None, [], [], None, defaults)
        tree.decorator_list, tree.returns = [], None
        tree.body = self._statements(tree.body)
        module = ast.fix_missing_locations(ast.Module([tree], []))
        self._rewriter.ingredients.append(ast.unparse(module).encode())
        namespace: dict[str, Any] = dict(self._constants)
        exec(compile(module, self._function.__code__.co_filename, "exec"), namespace)
        namespace["__name__"] = __name__
        namespace[tree.name].__qualname__ += str(len(self._rewriter.ingredients))  # A parent's may have the same name.
        return compiled(namespace[tree.name])

    def visit_Expr(self, node: ast.Expr) -> ast.AST:
        if self._is_reset and isinstance(node.value, ast.Call) and self._inherited(node.value.func) is gym.Env.reset:
            return ast.copy_location(ast.Pass(), node)
        return self.generic_visit(node)

    def visit_Assert(self, node: ast.Assert) -> ast.AST:
        if "action_space" in ast.unparse(node.test):  # The manager checks the actions.
            return ast.copy_location(ast.Pass(), node)
        node.msg = None  # The Python env gives it, when it repeats the step that has failed.
        return self.generic_visit(node)

    def visit_Raise(self, node: ast.Raise) -> ast.AST:
        return ast.copy_location(ast.Raise(self._constant(ValueError, node)), node)

    def visit_If(self, node: ast.If) -> ast.AST | list[ast.stmt]:
        if (holds := self._decided(node.test)) is None:
            return self.generic_visit(node)
        return self._statements(node.body if holds else node.orelse)

    def visit_IfExp(self, node: ast.IfExp) -> ast.AST:
        holds = self._decided(node.test)
        return self.generic_visit(node) if holds is None else self.visit(node.body if holds else node.orelse)

    def visit_AnnAssign(self, node: ast.AnnAssign) -> ast.AST | list[ast.stmt]:
        plain = ast.Pass() if node.value is None else ast.Assign([node.target], node.value)
        return self._statements([ast.copy_location(plain, node)])

    def visit_AugAssign(self, node: ast.AugAssign) -> ast.AST | list[ast.stmt]:
        if not self._is_own(node.target):
            return self.generic_visit(node)
        present = ast.copy_location(ast.Attribute(node.target.value, node.target.attr, ast.Load()), node)  # type: ignore[union-attr]
        value = ast.copy_location(ast.BinOp(present, node.op, node.value), node)
        return self.visit_Assign(ast.copy_location(ast.Assign([node.target], value), node))

    def visit_Assign(self, node: ast.Assign) -> list[ast.stmt]:
        """Assign to the env's attributes through temporaries, since an array in a record can only be overwritten."""
        after: list[ast.stmt] = []

        def redirected(target: ast.expr) -> ast.expr:
            if isinstance(target, ast.Tuple | ast.List):
                return ast.Tuple([redirected(each) for each in target.elts], ast.Store())
            if not (isinstance(target, ast.Attribute) and self._is_own(target)):
                return self.visit(target)  # type: ignore[no-any-return]
            name = f"assigned_{node.lineno}_{len(after)}"
            after.append(self._write(target, ast.Name(name, ast.Load())))
            return ast.Name(name, ast.Store())

        node.targets = [redirected(each) for each in node.targets]
        node.value = self._detached(node.value, is_stored=bool(after))
        return [node, *(ast.copy_location(each, node) for each in after)]

    def visit_Call(self, node: ast.Call) -> ast.AST:
        method = self._inherited(node.func)
        if method is None and isinstance(node.func, ast.Attribute) and self._is_own(node.func):
            method = inspect.getattr_static(type(self._rewriter.env), node.func.attr, None)
        if isinstance(method, staticmethod):
            node.func = self._constant(method.__func__, node)
        elif isinstance(method, FunctionType):
            is_reset = method.__name__ == "reset"
            own = ast.Name(str(self._self), ast.Load())
            arguments = [own, *map(self.visit, () if is_reset else node.args)]
            keywords = [self.visit(each) for each in (() if is_reset else node.keywords)]
            return ast.copy_location(
                ast.Call(self._named(self._rewriter.function(method, is_method=True)), arguments, keywords), node
            )
        elif isinstance(node.func, ast.Attribute) and ast.unparse(node.func.value) == f"{self._self}.{GENERATOR}":
            if (
                node.func.attr == "integers"
                and len(node.args) < 2
                and "high" not in (each.arg for each in node.keywords)
            ):
                node.args.insert(0, ast.Constant(0))  # numba needs both ends.
            elif node.func.attr == "choice":
                generator = node.func.value
                node.func, node.args = self._named(operations.choice), [generator, *node.args]
        elif self._value_of(node.func) is dict and not node.args:
            keys: list[ast.expr | None] = [ast.Constant(each.arg) for each in node.keywords]
            return self.visit_Dict(ast.copy_location(ast.Dict(keys, [each.value for each in node.keywords]), node))
        return self.generic_visit(node)

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        keys = [part_name(each.value) for each in node.keys if isinstance(each, ast.Constant)]
        if len(keys) < len(node.keys):
            self._refuse(node, "a dict must have fixed keys")
        values = [self.visit(each) for each in node.values]
        self._rewriter.ingredients.append(repr(keys).encode())
        made = ast.Call(self._named(_dict_type(tuple(keys))), values, []) if keys else ast.Tuple([], ast.Load())
        return ast.copy_location(made, node)

    def visit_Subscript(self, node: ast.Subscript) -> ast.AST:
        if (value := self._value_of(node)) is not _UNKNOWN and _is_load(node):
            return self._constant(value, node)
        if isinstance(node.slice, ast.Constant) and isinstance(node.slice.value, str):
            if not _is_load(node):
                self._refuse(node, "a dict can't be changed. Write it in one piece")
            return ast.copy_location(ast.Attribute(self.visit(node.value), part_name(node.slice.value), node.ctx), node)
        return self.generic_visit(node)

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if self._is_own(node):
            if node.attr == GENERATOR:
                address = ast.Attribute(ast.Attribute(node, "ctypes", ast.Load()), "data", ast.Load())
                return ast.copy_location(ast.Call(self._named(generator_at), [address], []), node)
            if isinstance(found := inspect.getattr_static(type(self._rewriter.env), node.attr, None), property):
                getter = self._rewriter.function(found.fget, is_method=True)  # type: ignore[arg-type]
                return ast.copy_location(ast.Call(self._named(getter), [node.value], []), node)
        if (value := self._value_of(node)) is not _UNKNOWN:
            return self._constant(value, node)
        if self._is_own(node) and node.attr not in self._fields:
            self._refuse(node, f"self.{node.attr} was not set in the constructor or in reset")
        return self.generic_visit(node)

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return node if (value := self._value_of(node)) is _UNKNOWN else self._constant(value, node)

    def visit_Global(self, node: ast.Global | ast.Nonlocal) -> ast.AST:
        self._refuse(node, "its state must be in its attributes")

    def _statements(self, statements: list[ast.stmt]) -> list[ast.stmt]:
        holder = ast.Module(statements, [])
        self.generic_visit(holder)
        return holder.body or [ast.Pass()]

    def _write(self, target: ast.Attribute, value: ast.expr) -> ast.stmt:
        if target.attr not in self._fields or target.attr == GENERATOR:
            self._refuse(
                target, f"self.{target.attr} must be a number or an array of one shape, set in reset at the latest"
            )
        present = ast.Attribute(target.value, target.attr, ast.Load())
        if (shape := self._rewriter.record[target.attr].shape) == ():
            return ast.Assign([target], ast.Call(self._named(operations.checked), [present, value], []))
        if len(shape) > 1:
            present = ast.Call(ast.Attribute(present, "ravel", ast.Load()), [], [])  # type: ignore[assignment]
        return ast.Expr(ast.Call(self._named(operations.store), [present, value], []))

    def _detached(self, value: ast.expr, *, is_stored: bool) -> ast.expr:
        """Copy an array field that is given another name, if it is replaced anywhere: Python would keep the old one."""
        if isinstance(value, ast.Tuple):
            value.elts = [self._detached(each, is_stored=is_stored) for each in value.elts]
            return value
        is_array = isinstance(value, ast.Attribute) and self._is_own(value) and value.attr in self._fields
        is_array = is_array and value.attr != GENERATOR and self._rewriter.record[value.attr].shape != ()  # type: ignore[attr-defined]
        is_replaced = is_array and (is_stored or self._assigns_whole(value.attr))  # type: ignore[attr-defined]
        visited: ast.expr = self.visit(value)
        return ast.Call(ast.Attribute(visited, "copy", ast.Load()), [], []) if is_replaced else visited

    def _assigns_whole(self, name: str) -> bool:
        nodes = ast.walk(_parsed(self._function))
        return any(isinstance(each, ast.Attribute) and each.attr == name and not _is_load(each) for each in nodes)

    def _is_own(self, node: ast.AST) -> bool:
        return isinstance(node, ast.Attribute) and isinstance(node.value, ast.Name) and node.value.id == self._self

    def _inherited(self, node: ast.expr) -> object:
        """Return the method that `super().name` means here, if the node is that."""
        if not (isinstance(node, ast.Attribute) and ast.unparse(node.value) == "super()" and self._self):
            return None
        return getattr(super(self._outer["__class__"], type(self._rewriter.env)), node.attr)

    def _value_of(self, node: ast.expr) -> Any:
        """Return the value of a constant, a global or an attribute that is no field, or of a part of one."""
        if isinstance(node, ast.Constant):
            return node.value
        if isinstance(node, ast.Name):
            return _UNKNOWN if node.id in self._locals else self._outer.get(node.id, _UNKNOWN)
        if isinstance(node, ast.Attribute):
            if self._is_own(node):
                is_computed = isinstance(inspect.getattr_static(type(self._rewriter.env), node.attr, None), property)
                owner = _UNKNOWN if node.attr in self._fields or is_computed else self._rewriter.env
            else:
                owner = self._value_of(node.value)
            is_opaque = owner is _UNKNOWN or isinstance(owner, np.ndarray | np.generic | list | tuple | int | float)
            return _UNKNOWN if is_opaque else getattr(owner, node.attr, _UNKNOWN)
        if isinstance(node, ast.Subscript) and isinstance(owner := self._value_of(node.value), dict | gym.spaces.Dict):
            return _UNKNOWN if (key := self._value_of(node.slice)) is _UNKNOWN else owner[key]
        return _UNKNOWN

    def _decided(self, test: ast.expr) -> bool | None:
        """Return the outcome of a test that is the same in every step, such as one of `render_mode`, or else None."""
        if isinstance(test, ast.UnaryOp) and isinstance(test.op, ast.Not):
            return None if (inner := self._decided(test.operand)) is None else not inner
        if isinstance(test, ast.BoolOp):
            first = self._decided(test.values[0])
            return first if first is isinstance(test.op, ast.Or) else None
        parts = [test.left, *test.comparators] if isinstance(test, ast.Compare) else [test]
        values = {f"part{at}": self._value_of(each) for at, each in enumerate(parts)}
        if any(each is _UNKNOWN for each in values.values()):
            return None
        first, *others = (ast.Name(name, ast.Load()) for name in values)  # type: ignore[assignment]
        plain = ast.Compare(first, test.ops, others) if isinstance(test, ast.Compare) else first  # type: ignore[arg-type]
        return bool(eval(ast.unparse(plain), values))  # type: ignore[arg-type]

    def _constant(self, value: Any, node: ast.AST) -> ast.expr:
        owner = getattr(value, "__self__", value)
        if (
            owner is random
            or owner is np.random
            or isinstance(owner, random.Random | np.random.RandomState | np.random.Generator)
        ):
            self._refuse(node, "it must draw from self.np_random, which is a stream for each env")
        if isinstance(value, list) and np.array(value).dtype.kind in "biuf":
            value = np.array(value)
        if isinstance(value, numba.core.dispatcher.Dispatcher):
            value = value.py_func
        if value is np.clip:
            value = operations.clip
        elif isinstance(value, FunctionType) and value.__module__.partition(".")[0] not in _KNOWN_TO_NUMBA:
            return ast.copy_location(self._named(self._rewriter.function(value, is_method=False)), node)
        elif isinstance(value, ModuleType | dict) or inspect.ismethod(value):
            self._refuse(node, f"{ast.unparse(node)} is no number, array or plain function")
        exact = value.tobytes() if isinstance(value, np.ndarray) else b""
        name = getattr(value, "__qualname__", None)
        self._rewriter.ingredients.append(
            repr((type(value), name or value, np.shape(value) if exact else 0)).encode() + exact
        )
        is_literal = value is None or type(value) in (bool, int, float, str)
        return ast.copy_location(ast.Constant(value) if is_literal else self._named(value, ast.unparse(node)), node)

    def _named(self, value: object, spelling: str = "") -> ast.Name:
        name = f"constant_{len(self._rewriter.spellings)}"
        self._constants[name], self._rewriter.spellings[name] = value, spelling
        self._locals.add(name)
        return ast.Name(name, ast.Load())

    def _refuse(self, node: ast.AST, problem: str) -> NoReturn:
        refuse(f"{Path(self._function.__code__.co_filename).name}, line {getattr(node, 'lineno', '?')}", problem)


_dict_types: dict[tuple[str, ...], type] = {}


def _dict_type(keys: tuple[str, ...]) -> type:
    return _dict_types.get(keys) or _dict_types.setdefault(keys, namedtuple("Dict", keys))


def _is_load(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return isinstance(node.ctx, ast.Load)


def _parsed(function: FunctionType) -> ast.FunctionDef:
    try:
        lines, first_line = inspect.getsourcelines(function)
        (tree,) = ast.parse(textwrap.dedent("".join(lines))).body
    except (OSError, SyntaxError, ValueError):
        refuse(function.__qualname__, "its source can't be read. Define it with def, in a file or a notebook")
    if not isinstance(tree, ast.FunctionDef):
        refuse(function.__qualname__, "it must be defined with def")
    return ast.increment_lineno(tree, first_line - 1)
