"""Builds protobuf messages. Unlike protobuf's own, its errors name a field of the wrong type."""

from collections.abc import Callable, Mapping
from typing import Any, ParamSpec, TypeVar

from google.protobuf.descriptor import FieldDescriptor
from google.protobuf.message import Message

Fields = ParamSpec("Fields")
M = TypeVar("M", bound=Message)

_TYPE_NAMES = {
    FieldDescriptor.CPPTYPE_BOOL: "bool",
    FieldDescriptor.CPPTYPE_DOUBLE: "float",
    FieldDescriptor.CPPTYPE_FLOAT: "float",
    FieldDescriptor.CPPTYPE_STRING: "str",
}


def build(message_type: Callable[Fields, M], /, *args: Fields.args, **fields: Fields.kwargs) -> M:
    """Create a message. A TypeError names the field, but not the value, which may be a secret."""
    try:
        return message_type(*args, **fields)
    except (TypeError, AttributeError, ValueError):
        for name, value in fields.items():
            _check_type(message_type, name, value)
        raise


def _check_type(message_type: Any, name: str, value: object) -> None:
    try:
        message_type(**{name: value})
    except (TypeError, AttributeError, ValueError) as error:
        field = message_type.DESCRIPTOR.fields_by_name.get(name)
        # A ValueError is about the type only if a map field got something other than a mapping.
        if not field or (
            isinstance(error, ValueError) and (isinstance(value, Mapping) or not _is_map(field))
        ):
            return
        raise TypeError(f"{name} must be of type {_describe_type(field)}") from None


def _is_map(field: Any) -> bool:
    return bool(field.message_type and field.message_type.GetOptions().map_entry)


def _describe_type(field: Any) -> str:
    if not field.message_type:
        name = "bytes" if field.type == field.TYPE_BYTES else _TYPE_NAMES.get(field.cpp_type, "int")
    elif _is_map(field):
        return f"dict[{', '.join(map(_describe_type, field.message_type.fields))}]"
    else:
        name = field.message_type.name
    return f"list[{name}]" if field.is_repeated else name
