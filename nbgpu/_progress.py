"""The progress bar of all one-off work."""

from tqdm.auto import tqdm


class Progress(tqdm):  # type: ignore[type-arg]
    monitor_interval = 0  # or tqdm leaves a thread running for good
