"""Generated training setups, each run with the plain loader and with a fixed one.

`cases` turns a number into choices, `program` writes them out as a user's module from the parts in
`snippets` and `pictures`, `world` runs that module, `state` records its objects, `oracle` compares
the batches, and `trial` gives the verdict. Only `paths` uses any but nbgpu's public names.
"""

import os

os.environ["NBGPU_OFFLINE"] = "1"
os.environ["NO_ALBUMENTATIONS_UPDATE"] = "1"
