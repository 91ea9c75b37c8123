"""The `data.augment` section of a job. docs/images.md describes its keys."""

from raytrain_app.config.section import NonNegative, Proportion, Section


class Augment(Section):
    """The random changes that each training read makes to a sample's pictures."""

    # This is the least share of each side that a crop keeps.
    crop: Proportion = 1.0
    flip: bool = False
    colour: NonNegative = 0.0
