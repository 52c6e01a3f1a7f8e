"""Generated training setups, each run with the plain loader and with a fixed one.

Only nbgpu's public names are used. `cases` turns a number into choices, `program` writes them out
as a user's module from the parts in `snippets`, `world` runs that module, `state` records its
objects, `oracle` compares the batches, and `trial` gives the verdict.
"""

import os

os.environ["NBGPU_OFFLINE"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
