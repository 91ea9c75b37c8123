"""Draws batches of images or volumes as one picture, for wandb and the report."""

import io

import torch
from PIL import Image
from torch import Tensor

# These are the numbers of axes in a batch of images and in a batch of volumes.
IMAGE_NDIM = 4
VOLUME_NDIM = 5


def render_grid(rows: list[Tensor], black: Tensor, white: Tensor) -> bytes:
    """Returns a PNG in which each batch of `rows` is a row of images. Values from `black` to `white` span its range."""
    strips = [torch.cat(_as_rgb(batch).unbind(), dim=2) for batch in rows]
    grid = torch.cat(strips, dim=1).permute(1, 2, 0)
    grid = (grid - black) / (white - black + 1e-12)
    grid = grid.nan_to_num().clamp(0, 1)
    pixels = (255 * grid).byte().cpu().numpy()
    png = io.BytesIO()
    Image.fromarray(pixels).save(png, "PNG")
    return png.getvalue()


def _as_rgb(batch: Tensor) -> Tensor:
    """Returns `[B, 3, height, width]`. It takes a volume's middle slice, and the first channel unless there are 3."""
    if batch.ndim == VOLUME_NDIM:
        batch = batch[:, :, batch.shape[2] // 2]
    if batch.shape[1] != 3:
        batch = batch[:, :1].expand(-1, 3, -1, -1)
    return batch.float()
