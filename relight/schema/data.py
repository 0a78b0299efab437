"""What all stored data is made of."""

from typing import Annotated, Any

from pydantic import BaseModel, ConfigDict, Field

from relight.schema.bounds import MAX_STEP

Step = Annotated[int, Field(ge=0, le=MAX_STEP)]
Metrics = dict[str, Any]


class Data(BaseModel):
    model_config = ConfigDict(frozen=True, ser_json_inf_nan="constants", defer_build=True)
