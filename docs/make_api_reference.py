"""Print the API reference: python docs/make_api_reference.py > docs/api.md

Signatures come from the syntax tree, so types and defaults appear as they are written in the source. A method or
property is listed if it is public and is abstract or has a docstring. A field is described by the Attributes section
of its class docstring, or else by the comment above it.
"""

import ast
import inspect
import re
import textwrap
import typing

from pydantic import BaseModel

import advtransfer as at
from advtransfer import attacks, defenses
from advtransfer.core.parts import Part
from advtransfer.engine.tracing.graph import Op, OpGraph
from advtransfer.results.audit_comparison import AuditComparison
from advtransfer.results.findings import Findings

EXTENSION_POINTS = [
    attacks.View,
    attacks.Sampled,
    attacks.Edit,
    attacks.Loss,
    attacks.FeatureLoss,
    attacks.Estimator,
    attacks.Neighbourhood,
    attacks.Update,
    attacks.Method,
    defenses.Defense,
    defenses.Transform,
]
EXTENSION_SUPPORT_CLASSES = [Part, attacks.Context, attacks.RandomStreams, attacks.BatchContext, OpGraph, Op]
LIST_SECTIONS = ("Args", "Attributes", "Raises")
CODE_SECTIONS = ("Example", "Examples")
SECTION_HEADER = re.compile(r"^(Args|Attributes|Raises|Returns|Yields|Warns|Notes?|Examples?):\n", re.MULTILINE)
MAX_SIGNATURE_LENGTH = 100


class AnnotationSimplifier(ast.NodeTransformer):
    """Removes quotes, `Annotated` metadata and the module's private type aliases from an annotation."""

    def __init__(self, module):
        self.private_aliases = {}
        for node in ast.parse(inspect.getsource(module)).body:
            if isinstance(node, ast.Assign | ast.TypeAlias):
                name = ast.unparse(node.name if isinstance(node, ast.TypeAlias) else node.targets[0])
                if name.startswith("_"):
                    self.private_aliases[name] = node.value

    def visit_Name(self, node):
        return self.visit(self.private_aliases[node.id]) if node.id in self.private_aliases else node

    def visit_Constant(self, node):
        return self.visit(ast.parse(node.value, mode="eval").body) if isinstance(node.value, str) else node

    def visit_Subscript(self, node):
        generic_name = ast.unparse(node.value)
        if generic_name == "Annotated":
            return self.visit(node.slice.elts[0])
        return node if generic_name == "Literal" else self.generic_visit(node)


def parse_definition(definition):
    """Return the syntax tree of a class or function, with simplified annotations, and its source lines."""
    definition = inspect.unwrap(definition)
    source = inspect.getsource(definition)
    tree = ast.parse(source).body[0]
    simplifier = AnnotationSimplifier(inspect.getmodule(definition))
    for node in ast.walk(tree):
        for attribute in ("annotation", "returns"):
            if getattr(node, attribute, None):
                setattr(node, attribute, simplifier.visit(getattr(node, attribute)))
    return tree, source.splitlines()


def escape_markdown(text):
    """Escape the characters outside code spans that Markdown would read as HTML or emphasis."""
    return re.sub(r"(`[^`]*`)|([<*])", lambda match: match[1] or f"\\{match[2]}", text)


def parse_docstring(docstring):
    """Split a Google-style docstring into its description and the dedented text of each section, by title."""
    description, *titles_and_bodies = SECTION_HEADER.split(docstring or "")
    sections = {}
    for title, body in zip(titles_and_bodies[::2], titles_and_bodies[1::2], strict=True):
        # A section ends at the first unindented line.
        indented, *trailing_text = re.split(r"\n(?=\S)", body, maxsplit=1)
        sections[title] = textwrap.dedent(indented).strip()
        description = "\n\n".join([description.strip(), *trailing_text])
    return description.strip(), sections


def parse_entries(section_text):
    """Return the `name: description` entries of a docstring section."""
    entries = {}
    for entry in re.split(r"\n(?=\S)", section_text):
        name, _, description = " ".join(entry.split()).partition(": ")
        if name:
            entries[name] = description
    return entries


def format_list(entries):
    items = [f"- `{name}`: {escape_markdown(text)}" if text else f"- `{name}`" for name, text in entries.items()]
    return "\n".join(items)


def format_code_block(code):
    return f"```python\n{code}\n```"


def format_docstring(description, sections):
    """Return the Markdown blocks for a parsed docstring."""
    blocks = []
    for paragraph in filter(None, description.split("\n\n")):
        is_code = paragraph.startswith(("    ", ">>>"))
        blocks.append(format_code_block(textwrap.dedent(paragraph)) if is_code else escape_markdown(paragraph))
    for title, text in sections.items():
        if title in LIST_SECTIONS:
            blocks += [f"{title}:", format_list(parse_entries(text))]
        elif title in CODE_SECTIONS:
            blocks += [f"{title}:", text if "```" in text else format_code_block(text)]
        else:
            blocks.append(f"{title}: {escape_markdown(' '.join(text.split()))}")
    return blocks


def format_parameter(argument, default=None, prefix=""):
    text = prefix + ast.unparse(argument)
    return text if default is None else f"{text} = {ast.unparse(default)}"


def format_signature(function_node, name, *, include_return_type=True):
    arguments = function_node.args
    positional = [*arguments.posonlyargs, *arguments.args]
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = [
        format_parameter(argument, default)
        for argument, default in zip(positional, defaults, strict=True)
        if argument.arg not in ("self", "cls")
    ]
    if arguments.vararg:
        parameters.append(format_parameter(arguments.vararg, prefix="*"))
    elif arguments.kwonlyargs:
        parameters.append("*")
    parameters += map(format_parameter, arguments.kwonlyargs, arguments.kw_defaults)
    if arguments.kwarg:
        parameters.append(format_parameter(arguments.kwarg, prefix="**"))
    suffix = f" -> {ast.unparse(function_node.returns)}" if include_return_type and function_node.returns else ""
    signature = f"{name}({', '.join(parameters)}){suffix}"
    if len(signature) > MAX_SIGNATURE_LENGTH:
        signature = "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){suffix}"])
    return format_code_block(signature)


def format_function(function):
    node, _ = parse_definition(function)
    docstring_blocks = format_docstring(*parse_docstring(ast.get_docstring(node)))
    return [f"### {get_heading(function)}", format_signature(node, function.__name__), *docstring_blocks]


def format_method(class_name, node):
    """Return the Markdown blocks for a method or property, or none if it is private or undocumented."""
    decorators = [ast.unparse(decorator) for decorator in node.decorator_list]
    docstring = ast.get_docstring(node)
    is_public = node.name == "__call__" or not node.name.startswith("_")
    if not is_public or not (docstring or "abstractmethod" in decorators):
        return []
    is_property = "property" in decorators or "cached_property" in decorators
    labels = {"abstract": "abstractmethod" in decorators, "class": "classmethod" in decorators}
    kind = " ".join([*(label for label, applies in labels.items() if applies), "property" if is_property else "method"])
    if is_property:
        signature = format_code_block(f"{node.name}: {ast.unparse(node.returns)}")
    else:
        signature = format_signature(node, node.name)
    return [f"#### `{class_name}.{node.name}` ({kind})", signature, *format_docstring(*parse_docstring(docstring))]


def format_field(cls, node):
    """Return `name: type = default` for an annotated assignment in the body of `cls`."""
    declaration = f"{node.target.id}: {ast.unparse(node.annotation)}"
    if node.value is None:
        return declaration
    default = ast.unparse(node.value)
    if default.startswith(("Field(", "field(")):
        field = getattr(cls, "model_fields", {}).get(node.target.id)
        if field is None or field.is_required():
            return declaration
        default = repr(field.get_default(call_default_factory=True))
    return f"{declaration} = {default}"


def read_preceding_comment(source_lines, node):
    comment_lines = []
    for line in reversed(source_lines[: node.lineno - 1]):
        if not line.strip().startswith("#"):
            break
        comment_lines.insert(0, line.strip().removeprefix("#").strip())
    return " ".join(comment_lines)


def format_class_origin(cls, base_links):
    """Return a line with the import statement, the base classes and, for an extension point, the guide."""
    module = next((m for m in (at, attacks, defenses) if cls.__name__ in m.__all__), inspect.getmodule(cls))
    text = f"`from {module.__name__} import {cls.__name__}`."
    if base_links:
        text += f" Inherits from {', '.join(base_links)}."
    if cls in EXTENSION_POINTS:
        text += " [Extending](extending.md) has examples."
    return text


def format_class(cls, documented_definitions):
    """Return the Markdown blocks for a class, with the members of its package bases that have no entry of their own."""
    documented_bases = [base for base in cls.__mro__[1:] if base in documented_definitions]
    member_sources = [
        base
        for base in reversed(cls.__mro__)
        if base.__module__.startswith("advtransfer.") and not any(base in other.__mro__ for other in documented_bases)
    ]
    base_links = [format_link(base) for base in documented_bases[:1]]
    if issubclass(cls, Exception):
        base_links += [f"`{base.__name__}`" for base in cls.__bases__ if base not in documented_bases]
    blocks = [f"### {get_heading(cls)}", format_class_origin(cls, base_links)]

    attribute_descriptions = {}
    fields = {}
    method_blocks = {}
    constructor_blocks = []
    for source_class in member_sources:
        class_node, source_lines = parse_definition(source_class)
        description, sections = parse_docstring(ast.get_docstring(class_node))
        attribute_descriptions |= parse_entries(sections.pop("Attributes", ""))
        for node in class_node.body:
            if isinstance(node, ast.AnnAssign) and not node.target.id.startswith("_"):
                fields[node.target.id] = format_field(cls, node), read_preceding_comment(source_lines, node)
            elif isinstance(node, ast.FunctionDef) and node.name == "__init__" and not issubclass(cls, BaseModel):
                constructor_blocks = [format_signature(node, cls.__name__, include_return_type=False)]
                constructor_blocks += format_docstring(*parse_docstring(ast.get_docstring(node)))
            elif isinstance(node, ast.FunctionDef):
                method_blocks[node.name] = format_method(cls.__name__, node)
    # The last member source is `cls`, so `description` and `sections` are its own.
    blocks += constructor_blocks + format_docstring(description, sections)

    attributes = {
        declaration: attribute_descriptions.pop(name, comment) for name, (declaration, comment) in fields.items()
    }
    attributes |= attribute_descriptions
    if attributes:
        blocks += ["Attributes:", format_list(attributes)]
    for member_blocks in method_blocks.values():
        blocks += member_blocks
    return blocks


def get_heading(definition):
    # The prefix keeps the anchors of `attack` and `Attack` distinct.
    return definition.__name__ if inspect.isclass(definition) else f"at.{definition.__name__}"


def format_link(definition):
    heading = get_heading(definition)
    return f"[`{heading}`](#{heading.replace('.', '').lower()})"


def find_nested_models(annotation):
    """Return the pydantic models in `annotation` and in their fields, recursively and without duplicates."""
    models = []
    children = typing.get_args(annotation)
    if inspect.isclass(annotation) and issubclass(annotation, BaseModel):
        models.append(annotation)
        children = [field.annotation for field in annotation.model_fields.values()]
    for child in children:
        models += find_nested_models(child)
    return list(dict.fromkeys(models))


def build_reference():
    exports = [getattr(at, name) for name in sorted(at.__all__)]
    chapters = {
        "Functions": [export for export in exports if not inspect.isclass(export)],
        "Classes": [
            *filter(inspect.isclass, exports),
            attacks.AttackResult,
            *find_nested_models(Findings | AuditComparison),
        ],
        "Extension points": EXTENSION_POINTS,
        "Classes used by extensions": EXTENSION_SUPPORT_CLASSES,
    }
    documented_definitions = [definition for definitions in chapters.values() for definition in definitions]
    blocks = [
        "# API reference",
        "Generated by `docs/make_api_reference.py` from the source. `at` is `import advtransfer as at`.",
        "\n".join(f"- {title}: {', '.join(map(format_link, definitions))}" for title, definitions in chapters.items()),
    ]
    for title, definitions in chapters.items():
        blocks.append(f"## {title}")
        for definition in definitions:
            if inspect.isclass(definition):
                blocks += format_class(definition, documented_definitions)
            else:
                blocks += format_function(definition)
    return "\n\n".join(blocks)


if __name__ == "__main__":
    print(build_reference())
