"""The base class of a job's sections, and the types that many keys have."""

from typing import Annotated

from pydantic import BaseModel, ConfigDict, Field

# These aliases give the ranges that many keys have. A Count starts at 1, and a Natural at 0.
Count = Annotated[int, Field(ge=1)]
Natural = Annotated[int, Field(ge=0)]
Positive = Annotated[float, Field(gt=0)]
NonNegative = Annotated[float, Field(ge=0)]
Proportion = Annotated[float, Field(gt=0, le=1)]
Text = Annotated[str, Field(min_length=1)]


class Section(BaseModel):
    """A section of a job. It is frozen, so `replace_keys` is the way to get a job with other values."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, protected_namespaces=(), frozen=True)
