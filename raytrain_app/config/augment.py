"""The `data.augment` section of a job. docs/images.md describes its keys."""

from typing import Annotated

from pydantic import Field

from raytrain_app.config.section import Proportion, Section


class Augment(Section):
    """The random changes that each training read makes to a sample's pictures."""

    # This is the least share of each side that a crop keeps.
    crop: Proportion = 1.0
    flip: bool = False
    # Brightness, contrast and saturation each change by up to this share.
    colour: Annotated[float, Field(ge=0, le=1)] = 0.0

    @property
    def moves_pixels(self) -> bool:
        return self.crop < 1 or self.flip

    @property
    def is_active(self) -> bool:
        return self.moves_pixels or self.colour > 0
