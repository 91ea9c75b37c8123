"""Inspecting a camera."""

import itertools
from collections.abc import Iterator, Mapping

from PIL import Image

from raytrain_app.data.formats import video
from raytrain_app.data.formats.lerobot_meta import Episode, Metadata
from raytrain_app.data.robot.statistics import format_ranges
from raytrain_app.errors import JobError
from raytrain_app.inspection.findings import Findings
from raytrain_app.utils import image_ops

_LOOKED_AT = 100  # episodes, evenly spaced
_FIRST_FRAMES = 30  # a camera may take this long to wake


def inspect_camera(metadata: Metadata, key: str, lengths: Mapping[int, int], findings: Findings) -> bool:
    """Returns whether it is worth training on. `lengths` has the episodes that were found."""
    try:
        return _inspect(metadata, key, lengths, findings)
    except JobError as error:
        findings.warn(f"{key}: {error}")
        return False


def _inspect(metadata: Metadata, key: str, lengths: Mapping[int, int], findings: Findings) -> bool:
    episodes = [episode for episode in metadata.episodes if episode.number in lengths]
    is_video = metadata.cameras[key]["dtype"] == "video"
    if is_video:
        files = {episode.number: metadata.clip(episode, key).file for episode in episodes}
        present = {file for file in {*files.values()} if file.is_file()}
        if not present:
            findings.warn(f"{key} is declared, but its video is missing, as at {files[episodes[0].number]}.")
            return False
        video.require_av()
        if missing := [number for number, file in files.items() if file not in present]:
            findings.warn(
                f"{key}: video is missing for {len(missing)} of {len(episodes)} episodes: {format_ranges(missing)}. "
                "Their frames are masked."
            )
        episodes = [episode for episode in episodes if files[episode.number] in present]
    else:
        episodes = list({episode.file: episode for episode in reversed(episodes)}.values())[::-1]
    looked = episodes[:: -(-len(episodes) // _LOOKED_AT)]
    black, short, looks, broken = [], [], set(), 0
    for episode in looked:
        try:
            frames = itertools.islice(_frames(metadata, episode, key, is_video), _FIRST_FRAMES)
            first = next(frames, None)
            if first is None or all(
                image_ops.is_black(image_ops.shrink(each, 32)) for each in itertools.chain([first], frames)
            ):
                black.append(episode.number)
            codec, count = _stream(metadata, episode, key) if is_video else ("embedded images", lengths[episode.number])
            looks |= {f"{codec} {first.width}x{first.height}"} if first else set()
            short += [episode.number] * (0 < count < lengths[episode.number])
        except JobError as error:
            if not broken:
                findings.warn(f"{key}: {error}")
            broken += 1
    findings.info(f"  {key}: {', '.join(sorted(looks)) or 'nothing readable'}")
    info = metadata.cameras[key].get("info") or metadata.cameras[key].get("video_info")
    declared = info.get("video.codec") if isinstance(info, dict) else None
    if declared and looks and not any(look.startswith(str(declared)) for look in looks):
        findings.warn(f"{key} is declared as {declared}. Its real codec is used.")
    for numbers, text in ((black, "is black at the start"), (short, "has fewer frames than there are rows")):
        if numbers:
            findings.warn(
                f"{key} {text} in {len(numbers)} of {len(looked)} episodes looked at: {format_ranges(numbers)}."
            )
    return not broken and len(black) < len(looked)


def _frames(metadata: Metadata, episode: Episode, key: str, is_video: bool) -> Iterator[Image.Image]:
    if is_video:
        return video.frames(metadata.clip(episode, key))
    return filter(None, video.embedded(metadata.root, episode.file, key))


def _stream(metadata: Metadata, episode: Episode, key: str) -> tuple[str, int]:
    """The codec, and the clip's number of frames, or 0 if the file does not say."""
    clip = metadata.clip(episode, key)
    with video.opened(clip.file) as stream:
        rate = float(stream.guessed_rate or 0)
        return stream.codec_context.codec.canonical_name, round(
            min(stream.frames, clip.end * rate) - clip.start * rate
        ) if rate else 0
