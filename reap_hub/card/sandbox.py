"""The Jinja environment of every card."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import FileSystemLoader, StrictUndefined, TemplateSyntaxError, nodes
from jinja2.sandbox import ImmutableSandboxedEnvironment

from reap_hub.card import formatting, markdown
from reap_hub.errors import OptionError

BUILT_IN = Path(str(files("reap_hub.templates")))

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


def check_blocks(template: Path) -> None:
    """Jinja drops a block that the parent lacks, so no rendering would show it."""
    with _source(template) as source:
        tree = _ENVIRONMENT.parse(source)
        for parent in tree.find_all(nodes.Extends):
            known = _ENVIRONMENT.get_template(parent.template.as_const()).blocks
            for block in tree.body:
                if isinstance(block, nodes.Block) and block.name not in known:
                    message = f"the block '{block.name}' is none of {', '.join(known)}"
                    raise TemplateSyntaxError(message, block.lineno)
