"""Write the API's reference from the protos; with --check, compare instead.

Each proto gets a page in docs/api/. docs/api.md keeps its own text, and gets the list of RPCs.
"""

import re
import sys
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import cyclopts
import grpc
from generate import ROOT, compile_protos, compiled
from google.protobuf import descriptor_pb2 as descriptors

from rewarm import v1 as pb
from rewarm._values.ids import ID_PATTERN
from rewarm.v1 import _validate_pb2 as validate
from rewarm_server.rpc.rules import RULES

PACKAGE = "rewarm.v1"
INDEX, FOLDER = ROOT / "docs/api.md", ROOT / "docs/api"
MARK = "<!-- The rest is generated from {} by `make generate`: do not edit. -->"
# The pages that a newcomer wants first. The others follow by name.
FIRST = ["scheduler", "snapshot", "sandbox", "worker", "fleet"]

PATTERNS = {
    f"^{ID_PATTERN}$": "an id",
    "^[A-Za-z0-9][A-Za-z0-9._/-]{0,316}$": "like an id, with `/` too, up to 317 characters",
    "^[0-9a-f]{20}$": "a runtime's id",
}
WORDING = {
    "gt": "above {}",
    "gte": "at least {}",
    "lte": "at most {}",
    "max_len": "up to {} characters",
    "max_items": "up to {} entries",
    "max_pairs": "up to {} entries",
    "unique": "no repeats",
    "defined_only": "a listed value",
}
# What a comment cannot mark as code: a flag, a name with underscores, a status code or a state.
WORDS = {code.name for code in grpc.StatusCode} | {
    name.partition("_STATE_")[2] for name in (*pb.WorkerState.keys(), *pb.SandboxState.keys())
}
CODE = re.compile(rf'(?<![\w"-])(--[a-z-]+|[A-Za-z]+(?:_[A-Za-z]+)+|{"|".join(WORDS)})(?![\w"])')
CAMEL_CASE = re.compile(r"\b(?:[A-Z][a-z]+){2,}\b")

Field = descriptors.FieldDescriptorProto
File = descriptors.FileDescriptorProto


def table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = [" | ".join(cell.replace("|", r"\|") for cell in row) for row in (headers, *rows)]
    head, *body = (f"| {line} |" for line in lines)
    return "\n".join([head, "|---" * len(headers) + "|", *body])


def comments(file: File) -> dict[str, str]:
    """Each comment as Markdown, under a name such as "Worker" or "Worker.pool"."""
    found = {}
    for location in file.source_code_info.location:
        if text := location.leading_comments:
            item: Any = file
            names = []
            for number, index in zip(location.path[::2], location.path[1::2], strict=True):
                item = getattr(item, item.DESCRIPTOR.fields_by_number[number].name)[index]
                names.append(item.name)
            text = "\n\n".join(" ".join(each.split()) for each in text.split("\n\n"))
            found[".".join(names)] = CODE.sub(r"`\1`", text.replace("<", "&lt;"))
    return found


def limits(rules: Any) -> Iterator[str]:
    """protovalidate's rules in words. One that has no wording is an error, and never left out."""
    for rule, value in sorted(rules.ListFields(), key=lambda pair: is_secondary(pair[0].name)):
        match rule.name:
            case "string" | "int32" | "int64" | "duration" | "enum" | "repeated" | "map":
                yield from limits(value)
            case "items" | "keys" | "values":
                each = "each" if rule.name == "items" else f"each {rule.name[:-1]}"
                yield f"{each} {' and '.join(limits(value))}"
            case "required" | "min_len" | "min_items" if value == 1:
                yield "required"
            case "pattern":
                yield PATTERNS.get(value, f"like `{value}`")
            case "in":
                yield " or ".join(f"`{each}`" for each in value)
            case "ignore":
                pass
            case name if name in WORDING:
                seconds = getattr(value, "seconds", None)
                yield WORDING[name].format(f"{value:,}" if seconds is None else f"{seconds:,} s")
            case name:
                sys.exit(f"scripts/api_docs.py has no wording for the rule {name}")


def is_secondary(rule: str) -> bool:
    """That a field is required, and its lower bound, are said first."""
    return rule not in ("required", "min_len", "min_items", "gt", "gte")


def field_rules(field: Field, alternatives: set[str]) -> str:
    rules = field.options.Extensions[validate.field]
    refuses_empty = rules.string.pattern or getattr(rules.string, "in")
    needed = refuses_empty and not rules.ignore and field.name not in alternatives
    return ", ".join(["required"] * bool(needed) + list(limits(rules)))


def roles(rpc: str) -> str:
    names = (pb.Role.Name(each).removeprefix("ROLE_").lower() for each in sorted(RULES[rpc].roles))
    return ", ".join(["admin", *names])


def title(file: File) -> str:
    return file.service[0].name if file.service else Path(file.name).stem.capitalize()


def page_name(file: File) -> str:
    return f"{Path(file.name).stem}.md"


def anchors(file: File) -> Iterator[tuple[str, str]]:
    """Where each name is described. A request and a response are under their RPC."""
    for each in (*file.message_type, *file.enum_type, *(m for s in file.service for m in s.method)):
        heading = re.sub("(Request|Response)$", "", each.name)
        yield each.name, f"{page_name(file)}#{heading.lower()}"


class Page:
    """One proto: its RPCs, each with its request and response, and then its other types."""

    def __init__(self, file: File, homes: dict[str, str]) -> None:
        self.file, self.homes = file, homes
        self.comments = {
            name: CAMEL_CASE.sub(lambda found: self.link(found[0]), text)
            for name, text in comments(file).items()
        }
        self.messages = {each.name: each for each in file.message_type}

    def text(self) -> str:
        source = f"proto/{self.file.name}"
        parts = [f"# {title(self.file)}", MARK.format(source)]
        parts += [f"Part of [the API](../api.md), from [{source}](../../{source})."]
        types = dict(self.messages)
        for service in self.file.service:
            parts.append(self.comments[service.name])
            for method in service.method:
                parts += self.rpc(service.name, method)
                del types[f"{method.name}Request"], types[f"{method.name}Response"]
        parts.append("## Types")
        for name, message in types.items():
            parts += [f"### {name}", self.comments[name], *self.fields("Field", message)]
        for enum in self.file.enum_type:
            rows = ((f"`{v.name}`", self.comments[f"{enum.name}.{v.name}"]) for v in enum.value)
            parts += [f"### {enum.name}", self.comments[enum.name]]
            parts.append(table(["Value", "Meaning"], rows))
        return "\n\n".join(parts) + "\n"

    def rpc(self, service: str, method: descriptors.MethodDescriptorProto) -> Iterator[str]:
        yield f"## {method.name}"
        yield self.comments[f"{service}.{method.name}"]
        yield f"Roles: {roles(method.name)}."
        sides = {"Request": method.client_streaming, "Response": method.server_streaming}
        for side, is_stream in sides.items():
            message = self.messages[method.name + side]
            # Its first sentence only says whose request or response it is.
            if rest := self.comments[message.name].partition(". ")[2]:
                yield f"{side}: {rest}"
            yield from self.fields(f"{side} (a stream)" if is_stream else side, message)
            if not message.field:
                yield f"The {side.lower()} is empty."

    def fields(self, heading: str, message: descriptors.DescriptorProto) -> Iterator[str]:
        rules = message.options.Extensions[validate.message]
        alternatives = {name for group in rules.oneof for name in group.fields}
        rows = [
            (
                f"`{field.name}`",
                self.type_of(field, message),
                self.comments[f"{message.name}.{field.name}"],
                field_rules(field, alternatives),
            )
            for field in message.field
        ]
        width = 4 if any(row[3] for row in rows) else 3
        if rows:
            yield table([heading, "Type", "Meaning", "Rules"][:width], (r[:width] for r in rows))
        for group in rules.oneof:
            names = " and ".join(f"`{name}`" for name in group.fields)
            yield f"Give {'exactly' if group.required else 'at most'} one of {names}."
        for rule in rules.cel:
            yield f'It can be refused with "{rule.message}".'

    def link(self, name: str) -> str:
        if name not in self.homes:
            return name
        return f"[{name}]({self.homes[name].removeprefix(page_name(self.file))})"

    def type_of(self, field: Field, message: descriptors.DescriptorProto) -> str:
        name = field.type_name.rpartition(".")[2]
        for entry in message.nested_type:
            if entry.name == name and entry.options.map_entry:
                return "map of " + " to ".join(self.type_of(each, entry) for each in entry.field)
        if field.type_name.startswith(f".{PACKAGE}."):
            name = self.link(name)
        name = name or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
        if field.label == Field.LABEL_REPEATED:
            return f"list of {name}"
        return f"optional {name}" if field.proto3_optional else name


def index(files: Sequence[File]) -> str:
    """docs/api.md: its own text, and then every RPC with the start of its comment."""
    mark = MARK.format("the protos")
    parts = [INDEX.read_text().partition(mark)[0] + mark]
    for file in files:
        page, texts = f"api/{page_name(file)}", comments(file)
        for service in file.service:
            rows = (
                (
                    f"[{each.name}]({page}#{each.name.lower()})",
                    re.split(r"(?<=\.)\s", texts[f"{service.name}.{each.name}"])[0],
                    roles(each.name),
                )
                for each in service.method
            )
            parts += [f"## [{service.name}]({page})", table(["RPC", "Does", "Roles"], rows)]
    shared = [f"[{title(each)}](api/{page_name(each)})" for each in files if not each.service]
    return "\n\n".join([*parts, "## Shared types", ", ".join(shared) + "."]) + "\n"


def pages() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as folder:
        compile_protos(Path(folder))
        ours = (each for each in compiled(Path(folder)).file if each.package == PACKAGE)
    by_name = {Path(each.name).stem: each for each in ours}
    files = [by_name[name] for name in dict.fromkeys([*FIRST, *sorted(by_name)])]
    homes = dict(pair for file in files for pair in anchors(file))
    return {INDEX: index(files)} | {FOLDER / page_name(f): Page(f, homes).text() for f in files}


def main(*, check: bool = False) -> None:
    wanted = pages()
    found = {path: path.read_text() for path in (INDEX, *FOLDER.glob("*.md"))}
    stale = sorted(path for path in wanted | found if wanted.get(path) != found.get(path))
    if check and stale:
        names = ", ".join(str(path.relative_to(ROOT)) for path in stale)
        sys.exit(f"the API's reference is out of date ({names}): run `make generate`")
    FOLDER.mkdir(exist_ok=True)
    for path in stale:
        if path in wanted:
            path.write_text(wanted[path])
        else:
            path.unlink()


if __name__ == "__main__":
    cyclopts.run(main)
