"""The validated types of a job's values, and `Section`, the base class of its sections."""

import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field

from relight.job.reference import Reference


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"should be a number, not {str(value).lower()}")
    return value


def _as_text(value: object) -> object:
    """Turn a number or a boolean back into text, since YAML does not read `1` or `true` as text."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def no_nul(text: str) -> str:
    if "\0" in text:
        raise ValueError("should not hold a NUL character")
    return text


def _variable_name(text: str) -> str:
    if not text or "=" in text or "\0" in text:
        raise ValueError("should be the name of an environment variable, without its value")
    return text


def names_function(text: str) -> str:
    if Reference.parse(text).function is None:
        raise ValueError(f"names no function: write {text}:FUNC")
    return text


def check_port_range(text: str) -> str:
    ends = re.fullmatch(r"([0-9]{1,5})-([0-9]{1,5})", text)
    if not (ends and 0 < int(ends[1]) < int(ends[2]) < 65536):
        raise ValueError("should be FIRST-LAST, such as 29500-29599")
    return text


Count = Annotated[int, Field(ge=0), BeforeValidator(_not_boolean)]
Positive = Annotated[int, Field(ge=1), BeforeValidator(_not_boolean)]
Amount = Annotated[float, Field(ge=0, allow_inf_nan=False), BeforeValidator(_not_boolean)]
Seconds = Annotated[float, Field(gt=0, le=1e8), BeforeValidator(_not_boolean)]
Text = Annotated[str, BeforeValidator(_as_text), AfterValidator(no_nul)]
Variable = Annotated[str, AfterValidator(_variable_name)]
Function = Annotated[Text, AfterValidator(names_function)]


def added_later(default: object) -> Any:
    """Declare a field that is left out of the serialized job while it has its default value.

    A deployment keeps the schema that it was registered with. If that schema lacks the field, the
    deployment would refuse a recorded job that has it, such as one from `relight-recover`.
    """
    return Field(default, exclude_if=lambda value: value == default)


class Section(BaseModel):
    """The base of `Job` and its sections. Prefect's form shows their fields' docstrings."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        use_attribute_docstrings=True,
        hide_input_in_errors=True,  # the input may hold a credential
        ser_json_inf_nan="constants",
    )
