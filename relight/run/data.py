"""The base class and the value types of all the data that is stored about a run."""

from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, ConfigDict, Field

from relight.bounds import MAX_STEP
from relight.gate import conceal_within

Step = Annotated[int, Field(ge=0, le=MAX_STEP)]
Metrics = Annotated[dict[str, Any], AfterValidator(conceal_within)]


class Data(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)
