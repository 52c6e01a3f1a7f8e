"""The stages of training: what a sampled line was doing. `places.py` tells them from a stack."""

from nbgpu._marks import IGNORED as IGNORED
from nbgpu._marks import THREAD_WAIT as THREAD_WAIT

# Within a fetch.
ITEM = "item"
COLLATE = "collate"
HANDOVER = "handover"  # receiving a worker's batch
WORKER_WAIT = "worker_wait"
WORKER_START = "worker_start"
BATCH_TRANSFORM = "batch_transform"
BATCH_COPY = "batch_copy"
SAMPLER = "sampler"  # choosing indices, which the training process does whatever the workers
LOADER = "loader"  # the loader's own bookkeeping
FETCH_STAGES = (  # where a stack shows several, the first of them wins
    SAMPLER,
    HANDOVER,
    WORKER_START,
    WORKER_WAIT,
    THREAD_WAIT,
    BATCH_COPY,
    COLLATE,
    BATCH_TRANSFORM,
    ITEM,
    LOADER,
)

# Between fetches.
MODEL = "model"
COPY = "copy"
SYNC = "sync"
COLLECTIVE = "collective"
ANOMALY = "anomaly"
CHECKPOINT = "checkpoint"
LOGGING = "logging"
CLEANUP = "cleanup"
HOST = "host"  # other work that is not the model's
BATCHING = "batching"  # host work that makes the batches of a loop with no loader
STARTUP = "startup"  # imports and compilation, which happen once
OVERHEAD_STAGES = (HOST, CHECKPOINT, LOGGING, CLEANUP)

# Never recorded.
DEBUGGER = "debugger"
