"""Mistakes that are so common that they get their own words."""

import re

from nbgpu._record.lines import stages
from nbgpu._record.recording import LoaderNote, Site

_AUDIO = re.compile(r"soundfile|librosa|torchaudio|torchcodec|audioread|wavfile|pydub")
# torchaudio takes an offset, but decodes the whole file all the same.
_PARTIAL_READ = re.compile(r"\b(offset|duration|frames|start|stop)\s*=")


def decodes_whole_file(site: Site) -> bool:
    call = site.call or ""
    reads_part = _PARTIAL_READ.search(site.source or "") and "torchaudio" not in call
    return site.sliced and bool(_AUDIO.search(call)) and not reads_part


def stops_workers(site: Site) -> bool:
    return site.stage == stages.CLEANUP and "multiprocessing" in site.libraries


def about_compute(site: Site | None) -> str | None:
    if site and site.line and "pandas" in site.libraries and "pandas.io" not in (site.call or ""):
        return (
            "Each item is looked up in a pandas DataFrame, which is slow: "
            "take its columns out with .to_numpy() once, in __init__."
        )
    if site and decodes_whole_file(site):
        return (
            "A whole audio file is decoded for each short clip: "
            "nbgpu.audio.read_clip(path, start, seconds) decodes only the clip."
        )
    return None


def about_io(site: Site | None, note: LoaderNote) -> str | None:
    if site and "tokeniz" in (site.call or "").lower():
        return "Making items waits for the tokenizer, which works on threads of its own."
    folder, source = note.folder or "", site.source if site else None
    if re.search(r"/g?drive\b", folder) or re.search(r"/content/g?drive/", source or ""):
        return "The files are on a Google Drive mount, where each read crosses the network."
    return f"The files are on a network mount, {folder}." if folder else None


def about_overhead(site: Site) -> tuple[str, str] | None:
    """What the loop does, and the way out."""
    if stops_workers(site):
        return (
            "stops the workers of a pass that was left unfinished",
            "tqdm.auto starts a second iterator that it never uses: write "
            "tqdm(iter(loader), total=len(loader)). After a break, use persistent_workers=True.",
        )
    if site.stage == stages.LOGGING and {"rich", "tqdm"}.intersection(site.libraries):
        return (
            "redraws a progress bar",
            "Pass refresh=False to tqdm's set_postfix and set_description; in Lightning, give "
            "the progress bar's callback refresh_rate=50.",
        )
    return None


def about_sync(site: Site | None) -> tuple[str, str]:
    """What makes the host wait for the GPU, and the way out."""
    copy_ahead = "give the loader pin_memory=True, and copy with non_blocking=True"
    if site and "torch.amp" in site.libraries:
        return (
            "GradScaler's check for overflow at every step",
            "Make the optimizer with fused=True, which checks on the GPU.",
        )
    if site and site.stage == stages.COPY:
        return (
            "A blocking copy at every step",
            f"Make constant tensors once, before the loop. For batches, {copy_ahead}.",
        )
    return (
        "Reading a result from the GPU at every step",
        "Add up loss.detach() on the GPU, and read, test or print it once an epoch. A plain "
        f".to(device) waits too, so {copy_ahead}.",
    )
