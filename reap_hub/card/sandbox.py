"""The Jinja environment of every card, and the check that finds a typo without rendering."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import FileSystemLoader, StrictUndefined, TemplateSyntaxError, meta, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from reap_hub.card import formatting, markdown
from reap_hub.errors import OptionError

BUILT_IN = Path(str(files("reap_hub.templates")))
_UNKNOWN: Any = object()

# With `autoescape`, blocks and macros return Markup, which `finalize` then leaves alone.
_ENVIRONMENT = ImmutableSandboxedEnvironment(
    loader=FileSystemLoader(BUILT_IN),
    undefined=StrictUndefined,
    autoescape=True,
    finalize=markdown.text,
    trim_blocks=True,
    lstrip_blocks=True,
)
_ENVIRONMENT.filters |= {
    "code": markdown.code,
    "fence": markdown.fence,
    "join": markdown.join,
    "lines": markdown.lines,
    "link": markdown.link,
    "table": markdown.table,
    "number": formatting.count,
    "parameters": formatting.parameters,
    "percent": formatting.percent,
    "share": formatting.share,
    "size": formatting.size,
}


@contextmanager
def _source(template: Path) -> Iterator[str]:
    """The template's text. A template is a program, so any exception is its author's mistake."""
    try:
        yield template.read_text(encoding="utf-8-sig")
    except Exception as error:
        line = f", line {error.lineno}" if isinstance(error, TemplateSyntaxError) else ""
        raise OptionError(
            f"The card template {template.name}{line} fails: {str(error).removesuffix('.')}. "
            "Correct the template."
        ) from error


def render(template: Path, values: Mapping[str, Any]) -> str:
    if template.parent == BUILT_IN:  # The loader compiles it only once.
        return _ENVIRONMENT.get_template(template.name).render(values)
    with _source(template) as source:
        return _ENVIRONMENT.from_string(source).render(values)


def check(template: Path, values: Mapping[str, Any]) -> None:
    """Refuse unknown names, attributes, filters and blocks, also in branches that do not run.

    Attributes are looked up on `values`, so those should have nothing missing or empty.
    """
    with _source(template) as source:
        tree = _ENVIRONMENT.parse(source)
        undeclared = meta.find_undeclared_variables(tree) - {*values, "super", "self"}
        # Blocks see what the top level sets, which Jinja's analysis does not follow.
        undeclared -= set(_assigned(tree))
        for name in tree.find_all(nodes.Name):
            if name.name in undeclared:
                raise _unknown("name", name.name, name, list(values))
        for kind, known in ((nodes.Filter, _ENVIRONMENT.filters), (nodes.Test, _ENVIRONMENT.tests)):
            for call in tree.find_all(kind):
                if call.name not in known:
                    raise _unknown(kind.__name__.lower(), call.name, call, list(known))
        _check_blocks(tree)
        _follow(tree, dict(values))


def _assigned(node: nodes.Node) -> Iterator[str]:
    for child in node.iter_child_nodes():
        match child:
            case nodes.Macro() | nodes.Name(ctx="store"):
                yield child.name
            case nodes.Assign() | nodes.AssignBlock() | nodes.Tuple() | nodes.If():
                yield from _assigned(child)


def _unknown(kind: str, name: str, node: nodes.Node, known: Sequence[str]) -> TemplateSyntaxError:
    hint = "".join(f" (did you mean '{match}'?)" for match in get_close_matches(name, known, 1))
    return TemplateSyntaxError(f"the {kind} '{name}' is undefined{hint}", node.lineno)


def _check_blocks(tree: nodes.Template) -> None:
    """Jinja drops a block that the parent lacks, without a word."""
    built_in = _ENVIRONMENT.list_templates(["jinja"])
    parents = list(filter(None, meta.find_referenced_templates(tree)))
    for name in parents:
        if name not in built_in:
            raise _unknown("built-in template", name, tree, built_in)
    if tree.find(nodes.Extends) and parents:
        known = list(_ENVIRONMENT.get_template(parents[0]).blocks)
        for block in tree.body:
            if isinstance(block, nodes.Block) and block.name not in known:
                raise _unknown("block", block.name, block, known)


def _follow(node: nodes.Node, scope: dict[str, Any]) -> Any:
    """Walk every branch. Returns an example of an expression's value, where that is plain."""
    match node:
        case nodes.Name():
            return scope.get(node.name, _UNKNOWN)
        case nodes.Getattr(attr=key) | nodes.Getitem(arg=nodes.Const(value=str(key))):
            owner = _follow(node.node, scope)
            if owner is _UNKNOWN or owner is None or isinstance(owner, Mapping):
                return _UNKNOWN
            if not hasattr(owner, key) or key.startswith("_"):
                raise _unknown("attribute", key, node, [n for n in dir(owner) if n[0] != "_"])
            return getattr(owner, key)
        case nodes.Getitem(arg=nodes.Const(value=int())):
            return _item(_follow(node.node, scope))
        case nodes.Filter(node=nodes.Node() as items, name="list" | "reverse" | "sort"):
            return _follow(items, scope)
        case nodes.Assign():
            _bind(node.target, _follow(node.node, scope), scope)
        case nodes.For():
            inner = dict(scope)
            _bind(node.target, _item(_follow(node.iter, scope)), inner)
            for child in node.iter_child_nodes(exclude=("target", "iter")):
                _follow(child, inner)
        case _:
            if isinstance(node, nodes.Macro | nodes.CallBlock | nodes.With):
                scope = dict(scope)
            for child in node.iter_child_nodes():
                if isinstance(child, nodes.Name) and child.ctx != "load":
                    scope[child.name] = _UNKNOWN
                _follow(child, scope)
    return _UNKNOWN


def _item(items: Any) -> Any:
    return items[0] if isinstance(items, list | tuple) and items else _UNKNOWN


def _bind(target: nodes.Node, value: Any, scope: dict[str, Any]) -> None:
    scope |= {name.name: _UNKNOWN for name in target.find_all(nodes.Name)}
    if isinstance(target, nodes.Name):
        scope[target.name] = value
