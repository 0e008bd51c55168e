"""Typed settings, which `--set name=value` and keyword arguments both fill."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from robvib.utils.errors import RobvibError, build_unknown_name_error
from robvib.utils.notation import parse_number

Number = Annotated[float, BeforeValidator(parse_number), Field(ge=0)]
Positive = Annotated[Number, Field(gt=0)]
Share = Annotated[Number, Field(le=1)]
Count = Annotated[int, Field(ge=1)]
# Omits a falsy value from the stored settings, and therefore from cache keys.
ONLY_IF_SET: Any = Field(exclude_if=lambda value: not value)


def _require_single_value(value: Any) -> Any:
    if isinstance(value, str) and "," in value and not Path(value.partition(":")[0]).exists():
        raise ValueError("give one value")
    return value


# Rejects comma-separated strings, which the pipeline then expands into a sweep.
SINGLE_VALUE = AfterValidator(_require_single_value)


class Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    @classmethod
    def parse(cls, owner: str, values: Mapping[str, Any]) -> Self:
        """Validate `values`. A `RobvibError` names `owner` and the first invalid setting."""
        try:
            return cls(**values)
        except ValidationError as error:
            first_error = error.errors()[0]
            name = str(first_error["loc"][0]) if first_error["loc"] else ""
            if first_error["type"] == "extra_forbidden":
                raise build_unknown_name_error(f"{owner} setting", name, cls.model_fields) from None
            location = f"{owner}: {name}={first_error['input']}" if name else owner
            message = first_error["msg"].removeprefix("Value error, ")
            raise RobvibError(f"{location}: {message}") from None
