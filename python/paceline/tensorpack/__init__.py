"""The tensorpack adapter, and the names of `tensorpack.callbacks.param`."""

from paceline._support.extras import needs_extra

with needs_extra("tensorpack"):
    from tensorpack.callbacks.param import (
        GraphVarParam,
        HyperParam,
        HyperParamSetter,
        HyperParamSetterWithFunc,
        ObjAttrParam,
        StatMonitorParamSetter,
    )

    from paceline.tensorpack._scheduler import Scheduler
    from paceline.tensorpack._setters import HumanHyperParamSetter, ScheduledHyperParamSetter

__all__ = [
    "GraphVarParam",
    "HumanHyperParamSetter",
    "HyperParam",
    "HyperParamSetter",
    "HyperParamSetterWithFunc",
    "ObjAttrParam",
    "ScheduledHyperParamSetter",
    "Scheduler",
    "StatMonitorParamSetter",
]
