"""Reading the JSON manifest of a stored format, which begins with the fields `format` and `version`."""

import json
from pathlib import Path
from typing import Annotated, TypeVar

from pydantic import BaseModel, PlainValidator, ValidationError

from .errors import InputError

Model = TypeVar("Model", bound=BaseModel)


def _any_text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("should be text")
    return value


# File names need not be valid Unicode, which pydantic's own `str` demands.
AnyText = Annotated[str, PlainValidator(_any_text)]


def read_versioned(path: Path, model: type[Model], description: str) -> Model:
    """The defaults of `model` name its format and the newest version. `description` completes "not ..."."""
    format, newest = (model.model_fields[name].default for name in ("format", "version"))
    try:
        fields = json.loads(path.read_bytes())
        if not isinstance(fields, dict) or fields.get("format") != format:
            raise InputError(f"{path}: not {description}")
        if isinstance(version := fields.get("version"), int) and version > newest:
            raise InputError(
                f"{path}: has version {version}, but this chroma3d reads up to {newest}; upgrade it"
            )
        return model.model_validate(fields)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from error
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{path}: damaged ({'.'.join(map(str, first['loc']))}: {first['msg']})") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: damaged ({error})") from error
