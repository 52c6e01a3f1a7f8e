"""What happens in a job's own process."""

import builtins
import os
import pickle
import sys
import traceback
from pathlib import Path
from types import ModuleType

import torch
import tqdm

from nbgpu._items.rng import Generators
from nbgpu._jobs import parcels

# The files in a job's folder.
SETTINGS, PARCEL, RESULT, FAILURE = "settings", "parcel", "result", "failure"
STREAMS = {"stdout": 1, "stderr": 2}

RESULT_ADVICE = "Return tensors, arrays, numbers or a state_dict."


def run(folder: Path) -> None:
    """Runs the job in this folder, leaves its result or its failure there, and ends the process."""
    for name, descriptor in STREAMS.items():
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), descriptor)
    _show_as_text()
    advice = (
        "Its function or item could not be rebuilt in a new process. Create what is named above "
        "inside the function."
    )
    try:
        # First, since a preloaded dataset is read again as it is unpickled.
        pickle.loads((folder / SETTINGS).read_bytes()).apply()
        (function, item, seed), definitions = parcels.receive(folder / PARCEL)
        Generators(gpus=False).seed(seed)
        torch.manual_seed(seed)  # reaches the card without starting CUDA
        advice = ""
        result = function(item)
        advice = f"Its result could not be pickled to a file. {RESULT_ADVICE}"
        parcels.send_back(result, folder / RESULT, definitions)
    except BaseException as error:
        if "invalid device ordinal" in str(error):
            advice = 'A job sees only its own GPU. Write "cuda" in place of "cuda:1".'
        frames = error.__traceback__ and error.__traceback__.tb_next
        text = "".join(traceback.format_exception(type(error), error, frames)) + advice
        (folder / FAILURE).write_text(text.strip(), "utf-8", "replace")
    os._exit(0)  # or it would wait for any thread or pool that the job has left


def _show_as_text() -> None:
    """Replaces `display` and `tqdm.notebook`, which need a kernel."""
    vars(builtins)["display"] = print
    module = sys.modules["tqdm.notebook"] = vars(tqdm)["notebook"] = ModuleType("tqdm.notebook")
    vars(module).update(dict.fromkeys(("tqdm", "tqdm_notebook"), tqdm.tqdm))
    vars(module).update(dict.fromkeys(("trange", "tnrange"), tqdm.trange))
