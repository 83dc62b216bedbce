"""The state of a run, apart from tensors. The aliases are the keys of the flat JSON object in a checkpoint."""

import json
from typing import Annotated, Any

from pydantic import BaseModel, Field

from buzzasr.storage.schemas import BaseEvaluationRecord


class EarlyStopping(BaseModel, validate_by_name=True):
    """Tracks the best dev scores, and the number of validations since."""

    best_step: int | None = None
    best_scores: Annotated[dict[str, Any], Field(alias="best")] = {}
    stale_validation_count: Annotated[int, Field(alias="scorings_without_gain")] = 0
    has_triggered: Annotated[bool, Field(alias="stopped_early")] = False

    def record_scores(self, step: int, scores: dict[str, float], metric: str, expects_improvement: bool = True) -> bool:
        """Return whether `scores[metric]` is the lowest so far. If not, it is stale only if `expects_improvement`."""
        if self.best_step is None or scores[metric] < self.best_scores[metric]:
            self.best_step = step
            self.best_scores = scores
            self.stale_validation_count = 0
            return True
        if expects_improvement:
            self.stale_validation_count += 1
        return False

    def trigger_if_stale(self, patience: int) -> bool:
        """Return whether `patience` consecutive validations were stale. If so, start a new count for the next stage."""
        if self.stale_validation_count < patience:
            return False
        self.has_triggered = True
        self.stale_validation_count = 0
        return True


class TrainState(BaseModel, validate_by_name=True):
    """The counters from which a run resumes. During training, only the `Trainer` changes them."""

    planned_steps: float
    micro_batch_seconds: Annotated[float, Field(alias="pass_seconds")]
    gradient_checkpointing: Annotated[bool, Field(alias="checkpointing")]
    base_evaluation: Annotated[BaseEvaluationRecord, Field(alias="before")] = {}

    step: int = 0
    """The number of completed steps."""
    progress: float = 0.0
    """The completed fraction of the schedule: by steps, or by time if the time limit is reached first."""
    speech_batch_count: Annotated[int, Field(alias="speech_batches")] = 0
    text_batch_count: Annotated[int, Field(alias="text_batches")] = 0
    skipped_step_count: Annotated[int, Field(alias="skipped_steps")] = 0
    speech_seconds: float = 0.0

    last_validation_step: Annotated[int, Field(alias="scored_step")] = 0
    last_validation_time: Annotated[float, Field(alias="scored_seconds")] = 0.0
    """Seconds since the start of the run."""
    validation_seconds: Annotated[float, Field(alias="scoring_cost")] = 0.0
    """The duration of the last validation, or an estimate before the first."""
    early_stopping: Annotated[EarlyStopping, Field(exclude=True)] = EarlyStopping()

    metrics_bytes: int = 0
    """The size of the metrics file when the checkpoint was saved."""
    phase_seconds: Annotated[dict[str, float], Field(alias="seconds")] = {}

    @classmethod
    def from_json(cls, text: str) -> TrainState:
        record = json.loads(text)
        return cls.model_validate(record | {"early_stopping": record})

    def to_json(self) -> str:
        return json.dumps(self.model_dump(by_alias=True) | self.early_stopping.model_dump(by_alias=True))
