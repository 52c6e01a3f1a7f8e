"""The pieces of user code that make pictures and masks, and augment them."""

from typing import NamedTuple

PICTURE = '''\
def picture(label, i):
    """Its channels hold the label, the column and the row."""
    height, width = {sizes}[i % 3]
    pixels = np.full((height, width, 3), int(label) % 256, "uint8")
    pixels[..., 1], pixels[..., 2] = np.arange(width), np.arange(height)[:, None]
    return pixels.repeat({zoom}, 0).repeat({zoom}, 1)

def outline(pixels):
    return pixels[..., 1] + 16 * pixels[..., 2]

def texture(pixels):
    return pixels * np.uint8([9, 17, 13]) + np.uint8(20)

def unknown(*images, **keywords):
    return images if len(images) > 1 else images[0]
'''
SIZES = {False: [(8, 8)] * 3, True: [(8, 8), (8, 12), (12, 8)]}
SHRUNK_SIDE, ZOOM = 8, 2


class Library(NamedTuple):
    """Steps whose result still shows the picture's shade, crop and direction: see `picture`."""

    compose: str
    call: str
    call_with_mask: str
    as_array: str
    center: str
    crop: str
    flip: str
    choice: str
    unbatched: str
    finish: str
    set_size: str
    resize: str  # a random step, with nothing left to chance


def _torchvision(name, image, mask, as_array, to_float):
    return Library(
        name + ".Compose([{steps}])",
        "{image} = {pipeline}(" + image + ")",
        mask and "{image}, {mask} = {pipeline}(" + f"{image}, {mask})",
        as_array,
        name + ".CenterCrop({size})",
        name + ".RandomCrop({size})",
        name + ".RandomHorizontalFlip({p})",
        f"{name}.RandomApply([{name}.RandomVerticalFlip(1.0)])",
        "unknown",
        f"{name}.{to_float}, {name}.Normalize([0.5] * 3, [0.25] * 3)",
        "{step}.size = ({size}, {size})",
        f"{name}.RandomResizedCrop(10, (1, 1), (1, 1))",
    )


LIBRARIES = {
    "v1": _torchvision("v1", "Image.fromarray({pixels})", "", "np.array(image)", "ToTensor()"),
    "v2": _torchvision(
        "v2",
        "torch.from_numpy({pixels}).permute(2, 0, 1)",
        "tv_tensors.Mask(outline(pixels))",
        "image.permute(1, 2, 0).numpy()",
        "ToDtype(torch.float32, scale=True)",
    ),
    "albumentations": Library(
        "A.Compose([{steps}], seed=1)",
        "{image} = {pipeline}(image={pixels})['image']",
        "out = {pipeline}(image={pixels}, mask=outline(pixels))\n"
        "{image}, {mask} = out['image'], out['mask']",
        "image",
        "A.CenterCrop({size}, {size})",
        "A.RandomCrop({size}, {size})",
        "A.HorizontalFlip(p={p})",
        "A.OneOf([A.VerticalFlip(p=1.0)], p=0.5)",
        "A.Lambda(image=unknown)",
        "A.Normalize([0.5] * 3, [0.25] * 3), ToTensorV2()",
        "{step}.height = {step}.width = {size}",
        "A.RandomResizedCrop((10, 10), (1, 1), (1, 1))",
    ),
}

# In place of a library's `finish`, with the same values: for the image's array, and for the mask.
AFTER = {
    "numpy": (
        "np.transpose(({array} / 255 - 0.5) / 0.25, (2, 0, 1)).astype(np.float32)",
        "np.asarray(mask)[None]",
    ),
    "torch": (
        "(torch.from_numpy({array}).permute(2, 0, 1).float() / 255 - 0.5) * 4",
        "torch.as_tensor(mask).long().unsqueeze(0)",
    ),
    "untraceable": ("np.stack([{array}[..., k] / 63.75 - 2 for k in range(3)])", "mask"),
}

# Steps for a second view. A pinned one gives the same for every draw, so values can be compared.
_PINNED_IN_BOTH = [
    "ColorJitter(brightness=(1.2, 1.2))",
    "ColorJitter(contrast=(0.7, 0.7))",
    "ColorJitter(saturation=(0.5, 0.5))",
    "RandomGrayscale(1.0)",
    "RandomRotation((90, 90))",
    "RandomAffine((20, 20), scale=(1.1, 1.1), interpolation=v1.InterpolationMode.BILINEAR)",
    "GaussianBlur(3, (0.8, 0.8))",
    "RandomInvert(1.0)",
    "RandomAdjustSharpness(1.5, 1.0)",
    "Pad(2, padding_mode='reflect')",
]
_FREE_IN_BOTH = [
    "RandomResizedCrop(8)",
    "RandomAffine(30, (0.1, 0.1), (0.8, 1.2), 10)",
    "RandomPerspective(p=0.9)",
    "ColorJitter(0.4, 0.4, 0.4, 0.1)",
]
POLICIES = ["TrivialAugmentWide()", "RandAugment()", "AutoAugment()"]  # they take no masks
PINNED = {
    "v1": [f"v1.{step}" for step in _PINNED_IN_BOTH],
    "v2": [f"v2.{step}" for step in _PINNED_IN_BOTH],
    "albumentations": [
        "A.RandomBrightnessContrast((0.1, 0.1), (-0.2, -0.2), p=1)",
        "A.ColorJitter((1, 1), (1, 1), (0.5, 0.5), (0, 0), p=1)",
        "A.RandomGamma((90, 90), p=1)",
        "A.ToGray(p=1)",
        "A.Rotate((90, 90), p=1)",
        "A.Affine(scale=(1.1, 1.1), rotate=(20, 20), p=1)",
        "A.Transpose(p=1)",
        "A.GaussianBlur((3, 3), (0.8, 0.8), p=1)",
        "A.PadIfNeeded(12, 12)",
    ],
}
FREE = {
    "v1": [f"v1.{step}" for step in _FREE_IN_BOTH + POLICIES],
    "v2": [f"v2.{step}" for step in (*_FREE_IN_BOTH, *POLICIES, "RandomErasing(0.9)")],
    "albumentations": [
        "A.RandomResizedCrop((8, 8))",
        "A.ShiftScaleRotate(p=0.9)",
        "A.HueSaturationValue(p=0.9)",
        "A.GaussNoise(p=0.9)",
        "A.CoarseDropout(p=0.9)",
        "A.OneOf([A.MotionBlur(), A.Blur()], p=0.9)",
    ],
}
# Whole pipelines, which take what v1's do.
TIMM = [
    "create_transform(8, is_training=True, re_prob=0.5)",
    "v1.Compose([create_transform(8, is_training=True, auto_augment='rand-m9-mstd0.5-inc1')])",
]
