"""Generate the API reference from the protos; with --check, fail if it is out of date.

Each proto gets a page in docs/api/. docs/api.md keeps its introduction, and gets the list of RPCs.
"""

import re
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import cyclopts
import grpc
from generate import ROOT, compile_protos, compiled
from google.protobuf import descriptor_pb2 as descriptors
from markdown_pages import render_table, write_pages

from rewarm import v1 as pb
from rewarm._values.ids import ID_PATTERN
from rewarm.v1 import _validate_pb2 as validate
from rewarm_server.rpc.rules import RULES

PACKAGE = "rewarm.v1"
INDEX, FOLDER = ROOT / "docs/api.md", ROOT / "docs/api"
GENERATED_MARKER = "<!-- The rest is generated from {} by `make generate`: do not edit. -->"
# These pages are listed first, for newcomers. The others follow in alphabetical order.
FIRST_PAGES = ["scheduler", "snapshot", "sandbox", "worker", "fleet"]

PATTERN_TEXTS = {
    f"^{ID_PATTERN}$": "an id",
    "^[A-Za-z0-9][A-Za-z0-9._/-]{0,316}$": "like an id, with `/` too, up to 317 characters",
    "^[A-Za-z0-9_][A-Za-z0-9._$-]{0,63}(:[A-Za-z0-9_][A-Za-z0-9._$-]{0,63})?$": "`USER[:GROUP]`",
    "^[0-9a-f]{20}$": "a runtime's id",
}
RULE_TEXTS = {
    "gt": "above {}",
    "gte": "at least {}",
    "lte": "at most {}",
    "max_len": "up to {} characters",
    "max_bytes": "up to {} bytes",
    "max_items": "up to {} entries",
    "max_pairs": "up to {} entries",
    "unique": "no repeats",
    "defined_only": "a listed value",
}
# Proto comments have no backticks, so flags, snake_case names, codes and states get them here.
CODE_WORDS = {code.name for code in grpc.StatusCode} | {
    name.partition("_STATE_")[2] for name in (*pb.WorkerState.keys(), *pb.SandboxState.keys())
}
CODE = re.compile(
    rf'(?<![\w"-])(--[a-z-]+|[A-Za-z]+(?:_[A-Za-z]+)+|{"|".join(CODE_WORDS)})(?![\w"])'
)
CAMEL_CASE = re.compile(r"\b(?:[A-Z][a-z]+){2,}\b")

Field = descriptors.FieldDescriptorProto
File = descriptors.FileDescriptorProto


def read_comments(file: File) -> dict[str, str]:
    """Return each comment as Markdown, keyed by a name such as "Worker" or "Worker.pool"."""
    comments = {}
    for location in file.source_code_info.location:
        if text := location.leading_comments:
            item: Any = file
            names = []
            for number, index in zip(location.path[::2], location.path[1::2], strict=True):
                item = getattr(item, item.DESCRIPTOR.fields_by_number[number].name)[index]
                names.append(item.name)
            text = "\n\n".join(" ".join(paragraph.split()) for paragraph in text.split("\n\n"))
            comments[".".join(names)] = CODE.sub(r"`\1`", text.replace("<", "&lt;"))
    return comments


def describe_rules(rules: Any) -> Iterator[str]:
    """Describe protovalidate's rules in words. Exit on an unknown rule, so that none is omitted."""
    for rule, value in sorted(rules.ListFields(), key=lambda pair: is_secondary(pair[0].name)):
        match rule.name:
            case "string" | "int32" | "int64" | "uint32" | "duration" | "enum" | "repeated" | "map":
                yield from describe_rules(value)
            case "bytes":
                yield from (text.replace("characters", "bytes") for text in describe_rules(value))
            case "items" | "keys" | "values":
                subject = "each" if rule.name == "items" else f"each {rule.name[:-1]}"
                text = " and ".join(describe_rules(value))
                yield from [f"{subject} {text}"] if text else []
            case "required" | "min_len" | "min_items" if value == 1:
                yield "required"
            case "pattern":
                yield PATTERN_TEXTS.get(value, f"like `{value}`")
            case "in":
                yield " or ".join(f"`{choice}`" for choice in value)
            case "ignore":
                pass
            case name if name in RULE_TEXTS:
                seconds = getattr(value, "seconds", None)
                yield RULE_TEXTS[name].format(f"{value:,}" if seconds is None else f"{seconds:,} s")
            case name:
                sys.exit(f"scripts/api_docs.py has no wording for the rule {name}")


def is_secondary(rule: str) -> bool:
    """Return whether a rule is listed after "required" and the lower bounds."""
    return rule not in ("required", "min_len", "min_items", "gt", "gte")


def describe_field_rules(field: Field, alternatives: set[str]) -> str:
    rules = field.options.Extensions[validate.field]
    refuses_empty = rules.string.pattern or getattr(rules.string, "in")
    is_required = refuses_empty and not rules.ignore and field.name not in alternatives
    return ", ".join(["required"] * bool(is_required) + list(describe_rules(rules)))


def describe_roles(rpc: str) -> str:
    if rpc not in RULES:
        sys.exit(f"{rpc} has no roles: add it to controlplane/rewarm_server/rpc/rules.py")
    names = (pb.Role.Name(role).removeprefix("ROLE_").lower() for role in sorted(RULES[rpc].roles))
    return ", ".join(["admin", *names])


def page_title(file: File) -> str:
    return file.service[0].name if file.service else Path(file.name).stem.capitalize()


def page_name(file: File) -> str:
    """Return the name of a proto's page. sandbox_file.proto shares the page of sandbox.proto."""
    return f"{Path(file.name).stem.partition('_')[0]}.md"


def list_links(file: File) -> Iterator[tuple[str, str]]:
    """Yield each name with its link. Requests and responses link to their RPC."""
    for item in (*file.message_type, *file.enum_type, *(m for s in file.service for m in s.method)):
        heading = re.sub("(Request|Response)$", "", item.name)
        yield item.name, f"{page_name(file)}#{heading.lower()}"


class Page:
    """The page of one proto: its RPCs with their requests and responses, then its other types."""

    def __init__(self, files: Sequence[File], links: dict[str, str]) -> None:
        self.file, self.links = files[0], links
        self.comments = {
            name: CAMEL_CASE.sub(lambda match: self.link(match[0]), text)
            for file in files
            for name, text in read_comments(file).items()
        }
        self.messages = {message.name: message for file in files for message in file.message_type}
        self.enums = [enum for file in files for enum in file.enum_type]

    def render(self) -> str:
        source = f"proto/{self.file.name}"
        parts = [f"# {page_title(self.file)}", GENERATED_MARKER.format(source)]
        parts += [f"Part of [the API](../api.md), from [{source}](../../{source})."]
        types = dict(self.messages)
        for service in self.file.service:
            parts.append(self.comments[service.name])
            for method in service.method:
                parts += self.render_rpc(service.name, method)
                del types[f"{method.name}Request"], types[f"{method.name}Response"]
        parts.append("## Types")
        for name, message in types.items():
            parts += [f"### {name}", self.comments[name], *self.render_fields("Field", message)]
        for enum in self.enums:
            rows = ((f"`{v.name}`", self.comments[f"{enum.name}.{v.name}"]) for v in enum.value)
            parts += [f"### {enum.name}", self.comments[enum.name]]
            parts.append(render_table(["Value", "Meaning"], rows))
        return "\n\n".join(parts) + "\n"

    def render_rpc(self, service: str, method: descriptors.MethodDescriptorProto) -> Iterator[str]:
        yield f"## {method.name}"
        yield self.comments[f"{service}.{method.name}"]
        yield f"Roles: {describe_roles(method.name)}."
        sides = {"Request": method.client_streaming, "Response": method.server_streaming}
        for side, is_stream in sides.items():
            message = self.messages[method.name + side]
            # Skip the first sentence, which only names the RPC.
            if rest := self.comments[message.name].partition(". ")[2]:
                yield f"{side}: {rest}"
            yield from self.render_fields(f"{side} (a stream)" if is_stream else side, message)
            if not message.field:
                yield f"The {side.lower()} is empty."

    def render_fields(self, heading: str, message: descriptors.DescriptorProto) -> Iterator[str]:
        rules = message.options.Extensions[validate.message]
        alternatives = {name for group in rules.oneof for name in group.fields}
        rows = [
            (
                f"`{field.name}`",
                self.describe_type(field, message),
                self.comments[f"{message.name}.{field.name}"],
                describe_field_rules(field, alternatives),
            )
            for field in message.field
        ]
        width = 4 if any(row[3] for row in rows) else 3
        if rows:
            yield render_table(
                [heading, "Type", "Meaning", "Rules"][:width], (r[:width] for r in rows)
            )
        for group in rules.oneof:
            names = " and ".join(f"`{name}`" for name in group.fields)
            yield f"Set {'exactly' if group.required else 'at most'} one of {names}."
        for rule in rules.cel:
            yield f'Validation can fail with "{rule.message}".'

    def link(self, name: str) -> str:
        if name not in self.links:
            return name
        return f"[{name}]({self.links[name].removeprefix(page_name(self.file))})"

    def describe_type(self, field: Field, message: descriptors.DescriptorProto) -> str:
        name = field.type_name.rpartition(".")[2]
        for entry in message.nested_type:
            if entry.name == name and entry.options.map_entry:
                return "map of " + " to ".join(
                    self.describe_type(part, entry) for part in entry.field
                )
        if field.type_name.startswith(f".{PACKAGE}."):
            name = self.link(name)
        name = name or Field.Type.Name(field.type).removeprefix("TYPE_").lower()
        if field.label == Field.LABEL_REPEATED:
            return f"list of {name}"
        return f"optional {name}" if field.proto3_optional else name


def render_index(files: Sequence[File]) -> str:
    """Render docs/api.md: its introduction, then every RPC with its comment's first sentence."""
    marker = GENERATED_MARKER.format("the protos")
    parts = [INDEX.read_text().partition(marker)[0] + marker]
    for file in files:
        page, texts = f"api/{page_name(file)}", read_comments(file)
        for service in file.service:
            rows = (
                (
                    f"[{method.name}]({page}#{method.name.lower()})",
                    re.split(r"(?<=\.)\s", texts[f"{service.name}.{method.name}"])[0],
                    describe_roles(method.name),
                )
                for method in service.method
            )
            parts += [f"## [{service.name}]({page})", render_table(["RPC", "Does", "Roles"], rows)]
    shared = [f"[{page_title(file)}](api/{page_name(file)})" for file in files if not file.service]
    return "\n\n".join([*parts, "## Shared types", ", ".join(shared) + "."]) + "\n"


def render_pages() -> dict[Path, str]:
    with tempfile.TemporaryDirectory() as folder:
        compile_protos(Path(folder))
        api_files = (file for file in compiled(Path(folder)).file if file.package == PACKAGE)
    by_name = {Path(file.name).stem: file for file in api_files}
    files = [by_name[name] for name in dict.fromkeys([*FIRST_PAGES, *sorted(by_name)])]
    links = dict(pair for file in files for pair in list_links(file))
    pages: dict[str, list[File]] = {}
    for file in files:
        pages.setdefault(page_name(file), []).append(file)
    return {INDEX: render_index([parts[0] for parts in pages.values()])} | {
        FOLDER / name: Page(parts, links).render() for name, parts in pages.items()
    }


def main(*, check: bool = False) -> None:
    write_pages(dict.fromkeys(FOLDER.glob("*.md")) | render_pages(), check=check)


if __name__ == "__main__":
    cyclopts.run(main)
