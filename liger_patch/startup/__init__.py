"""What `liger-patch run` leaves in each Python process of the program.

Nothing heavy is imported until the process builds its first model. By then it has imported torch and transformers
itself, so whatever it sets before its imports, such as CUDA_VISIBLE_DEVICES or HF_HOME, takes effect as it always did.
"""

import functools
import json
import os
from typing import Any

from liger_patch import versions
from liger_patch.importing import when_imported
from liger_patch.startup.notes import Notes

VARIABLE = "LIGER_PATCH_RUN"  # JSON: the options, and where the run's processes keep their notes


def begin() -> None:
    if VARIABLE in os.environ:
        options, folder = json.loads(os.environ[VARIABLE])
        notes = Notes(folder, options)
        when_imported("transformers.modeling_utils", lambda module: _await_model(module, options, notes))


def _await_model(modeling_utils: Any, options: dict[str, Any], notes: Notes) -> None:
    """transformers is still in the middle of its imports here, too early for ours."""
    stock = modeling_utils.PreTrainedModel.__init__

    @functools.cache
    def start() -> None:
        try:
            versions.require("torch", "transformers")
        except ImportError as error:  # programs catch this kind, and would blame their own dependencies
            notes.stop(str(error))
        from liger_patch.hf.api import launched

        launched.start(options, notes.add)

    @functools.wraps(stock)
    def __init__(*args: Any, **kwargs: Any) -> None:
        start()
        stock(*args, **kwargs)

    modeling_utils.PreTrainedModel.__init__ = __init__
