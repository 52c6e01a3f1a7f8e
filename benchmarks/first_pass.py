"""What `preload` costs once, in plain epochs of the same loader with two workers."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from functools import partial

import albumentations as A
import cv2
from albumentations.pytorch import ToTensorV2
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as T

import nbgpu
from benchmarks.common import SCRATCH, Targets, fashion_pngs, side_by_side
from benchmarks.photos import Photos
from benchmarks.preload_scale import CONSTANT, peak_memory

AS_TENSOR = T.ToTensor(), T.Normalize([0.485, 0.456, 0.406], [0.229, 0.224, 0.225])
TRAINING = T.Compose([T.RandomResizedCrop(224), T.RandomHorizontalFlip(), *AS_TENSOR])
VALIDATION = T.Compose([T.Resize(256), T.CenterCrop(224), *AS_TENSOR])


class WithPillow(Dataset):
    def __init__(self, paths, length, transform=TRAINING):
        self.paths, self.length, self.transform = paths, length, transform

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        image = Image.open(self.paths[index % len(self.paths)]).convert("RGB")
        return self.transform(image), index


class WithOpenCV(WithPillow):
    def __init__(self, paths, length):
        steps = [A.RandomResizedCrop((224, 224)), A.HorizontalFlip(), A.Normalize(), ToTensorV2()]
        super().__init__(paths, length, A.Compose(steps))

    def __getitem__(self, index):
        image = cv2.imread(str(self.paths[index % len(self.paths)]))
        return self.transform(image=image)["image"], index


def enlarged(paths):
    """Some of the photos at 2000×1500, written once."""
    (folder := SCRATCH / "large-photos").mkdir(parents=True, exist_ok=True)
    for path in paths[:16]:
        if not (folder / path.name).exists():
            Image.open(path).resize((2000, 1500)).save(folder / path.name, quality=90)
    return [folder / path.name for path in paths[:16]]


def epoch(*loaders):
    for loader in loaders:
        for _ in loader:
            pass


def first_pass(source, **options):
    nbgpu.preload(source, **options).release()


def plain_and_first(dataset, **options):
    loader = DataLoader(dataset, 8, shuffle=True, num_workers=2)
    contenders = {"plain": partial(epoch, loader), "first": partial(first_pass, loader, **options)}
    return side_by_side(contenders, rounds=3)


def by_hand(paths, length):
    """The floor for large photos: two threads decode them into a list, and nothing is checked."""
    files = [str(paths[index % len(paths)]) for index in range(length)]
    loader = DataLoader(WithOpenCV(paths, length), 8, shuffle=True, num_workers=2)
    with ThreadPoolExecutor(2) as pool:
        ways = {"plain": partial(epoch, loader), "list": lambda: [*pool.map(cv2.imread, files)]}
        seconds = side_by_side(ways, rounds=1)  # a second round would reuse the first's memory
    return seconds["list"] / seconds["plain"]


def with_fastai():
    from fastai.vision import all as vision

    dls = vision.ImageDataLoaders.from_folder(
        fashion_pngs(), img_cls=vision.PILImageBW, bs=256, num_workers=2
    )
    contenders = {"plain": partial(epoch, *dls.loaders), "first": partial(first_pass, dls)}
    return side_by_side(contenders, rounds=1)


def at_scale(paths, length):
    """Seconds, peak memory, and the bytes of the decoded photos."""
    loader = DataLoader(WithPillow(paths, length), 32, num_workers=2)
    nbgpu.preload(DataLoader(WithPillow(paths, 4), 2), device="cpu")  # imports
    _, seconds, peak = peak_memory(partial(nbgpu.preload, loader, device="cpu"))
    sizes = [3 * image.width * image.height for image in map(Image.open, paths)]
    return seconds, peak, sum(sizes) * length / len(paths)


def main():
    photos = Photos(0, 0).paths
    large = enlarged(photos)
    rows = {
        "96 large photos, Albumentations": plain_and_first(WithOpenCV(large, 96)),
        "96 large photos, torchvision": plain_and_first(WithPillow(large, 96)),
        "400 large photos, Albumentations": plain_and_first(WithOpenCV(large, 400)),
        "400 large photos, shrink=256": plain_and_first(WithOpenCV(large, 400), shrink=256),
        "2,000 photos, Albumentations": plain_and_first(WithOpenCV(photos, 2000)),
        "2,000 photos, torchvision": plain_and_first(WithPillow(photos, 2000)),
        "2,000 photos, no random step": plain_and_first(WithPillow(photos, 2000, VALIDATION)),
        "70,000 PNGs, fastai": with_fastai(),
    }
    floor = by_hand(large, 400)
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        small, big = pool.map(partial(at_scale, photos), (800, 8000))
    with Targets() as targets:
        for name, seconds in rows.items():
            times = ", ".join(f"{way} {value:.2f} s" for way, value in seconds.items())
            targets.check(f"{name} ({times})", seconds["first"] / seconds["plain"], at_most=1.5)
        print(f"       400 large photos, only decoded into a list: {floor:.2f}")
        targets.check("time for ten times the photos", big[0] / small[0], at_most=11)
        for _, peak, decoded in (small, big):
            label = f"peak less 150 MB, over {decoded / 1e6:.0f} MB of pixels"
            targets.check(label, (peak - CONSTANT) / decoded, at_most=1.2)


if __name__ == "__main__":
    main()
