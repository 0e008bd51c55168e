"""Stored results and the statistics derived from them. Runs no model and imports no PyTorch."""

from robvib.records.record import (
    AttackRecord,
    DataInfo,
    Figure,
    FixedEpsilonRecord,
    MetricRecord,
    ModelInfo,
    Record,
    build_record,
)

__all__ = [
    "AttackRecord",
    "DataInfo",
    "Figure",
    "FixedEpsilonRecord",
    "MetricRecord",
    "ModelInfo",
    "Record",
    "build_record",
]
