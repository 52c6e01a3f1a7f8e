"""Every threshold that the rules use. Shares are of the run's time unless they say otherwise."""

# A run is judged once it has this much time, and any one of the next three.
MIN_SECONDS = 0.5
MIN_STEPS = 10
LONG_SECONDS = 10.0
LONG_WAIT = 2.0  # seconds: the slowest loaders make the fewest steps in a trial

MATTERS = 0.15  # a cost below this is not worth the user's attention
MENTION = 0.10  # but a part of a cost that matters is listed from this size
LOADER_MATTERS = 0.03  # a loader that costs less is left out of a fix
VALIDATION = 0.30
STRAGGLER = 0.20  # one rank's work beyond the others'
HELD_UP = 0.30  # blocked in collectives, which take some time in any job
MOSTLY = 0.8  # of a cost
LINE = 0.15  # of a cause: a line that holds less does not explain it
USERS_LINE = 0.25  # from which the user's own line is named before a heavier library call

# "Healthy" needs this much of the loop to be in steps, and on a CPU this much of them in the model.
IN_STEPS = 0.6
IN_MODEL = 0.5

SETUP = 0.30  # of the run without its imports
SETUP_SECONDS = 1.0  # less is not worth a word
MAX_FOLDS = 10  # of one epoch each: more loaders than that are the loop's own
FIRST_FOLD = 0.25  # of a line's time in each later fold, that it must take before the first
SURELY_SAMPLED = 0.1  # seconds: a line that runs for so long is seen each time
UNSEEN_MODEL = 0.5  # of a run with no steps: with more in the model, it is not all set-up
MAX_STRETCH = 5  # times their own seconds that samples stand for, on a crowded machine

# Steps that keep getting slower.
MIN_STRETCHES = 8  # of steps, in a trend
GROWING_STEPS = 1.5  # the last quarter's steps over the first's
EQUAL_INPUT = 1.15  # likewise, their batches' bytes
STEADY_RISE = 0.125  # of the whole rise, from one quarter to the next
IN_ORDER = 0.9  # of all pairs of stretches: the later one is slower

# Padding.
PADDED_BATCHES = 3  # of those studied
GROUPING = 0.25  # of the time: a fix that changes the order must save more than others
FULL_STEPS = 0.85  # of their time that the GPU works; below it, launching kernels is the limit
LEAST_STEP = 3e-3  # seconds of a step that go to Python, whatever the length
LENGTH_POWER = 1.15  # the power of the length that the passes' time follows, for attention's sake
# Reading the weights, and updating them, cost a step about as much as this many more tokens.
READING_TOKENS, UPDATING_TOKENS = 30, 170

CHEAP_ITEM = 40e-6  # seconds: below this an item is a lookup, and the cost is Python's loop
CHEAP_INDEX = 10e-6  # seconds a sample: torch's own samplers take less
MIN_RESTARTS = 5  # passes that were each left after one batch
ONE_BATCH = 1.5  # batches that such passes serve on average, at most
REPEATED = 1.5  # times a stream's length: a pass that serves more repeats it
HANDOVER_BATCH = 3e-3  # seconds that passing on a worker's batch may take, and beyond that
HANDOVER_RATE = 0.5e9  # bytes a second
WORKERS_PER_CORE = 2  # more than this, and they get in each other's way
STEP_JITTER = 1.15  # an undisturbed loop's mean step over its quick ones

BUSY_GPU = 0.75  # utilization from which a GPU counts as filled
IDLE_GPU = 0.05  # and below which it counts as unused
IDLE_MEMORY = 0.05  # of a card's: the driver alone holds less
TRITON = 7.0  # the compute capability that torch.compile needs
NVML_LAG = 0.25  # seconds at the end of a run that its readings do not cover yet
SLOW_FIRST_STEP = 2  # times the usual step: what a first step takes beyond that is warm-up
# Bytes a second that pinned memory uploads at, from a compute capability on: PCIe 5, 4 and 3.
BUS_RATES = ((9.0, 48e9), (8.0, 24e9), (0.0, 12e9))
SLOWEST_UPLOAD = 3e9  # from pageable memory
THROTTLED = 0.5  # of the time
FULL_SHARED_MEMORY = 0.9  # of its size
SWAP_GROWTH = 200e6  # bytes
STEADY_GROWTH = 200e6  # bytes, over at least GROWTH_SECONDS
GROWTH_SECONDS = 2.0
STEADY_LEAK = 0.04  # of that growth, in each fifth of the run

# Predictions rest on these, which were fitted to `python -m benchmarks.verdicts`.
RESIDENT_BATCH = 60e-6  # seconds that a resident loader still takes, and on the CPU also
RESIDENT_CPU_RATE = 3e9  # bytes a second
COLD_WORK, COLD_FETCH = 1.2, 45e-6  # between steps, a fetch takes longer: a factor, and seconds
CROWDING = 1.2  # how much longer work takes where workers and the loop share the cores
# torch's threads spin after each step, and keep workers off their cores for this long at most.
SPINNING, SPINNING_SHARE = 11e-3, 0.7  # seconds a step, and of the workers' time
# A step that follows a long fetch finds the CPU's caches cold and torch's threads asleep.
LONG_FETCH = 10e-3  # seconds, from which that has its full effect
COLD_STEP, COLD_SHARE = 0.7e-3, 0.25  # what it adds even to the quick steps: at most either
WARM_JITTER = 1.05  # the mean step without it, over the quick ones
COLDEST_STEP = 5e-3  # seconds that it adds at most to the mean step
WORKER_EXIT = 3e-3  # seconds after a pass, at most, in dropping its workers' queues
MOST_CROWDING = 2.0
FILLING = 1.5  # untried, over the time in reading the items on all cores

WORTHWHILE_GAIN = 1.1
SHRINKING_GAIN = 1.3  # over the best fix that keeps the pixels
TRIAL_ERROR = 0.2  # of a fixed loader's time: a gain must be worthwhile in spite of it
LATEST_PAYBACK = 30  # epochs, or ten times those of the run
READ_ONCE = 1.05  # readings of each item
WHOLE_EPOCH = 0.9  # of the data
