"""The handler of the `Chunks` layout."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from raytrain_app.config.data import Source
from raytrain_app.core.batch import Batch
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import Chunks, DataSpec
from raytrain_app.data.cache import CacheEntry
from raytrain_app.data.columns import chunk_columns
from raytrain_app.data.formats.lerobot import LeRobotReader
from raytrain_app.data.formats.lerobot_meta import declared_frame_sizes
from raytrain_app.data.formats.reader import Reader
from raytrain_app.data.formats.schemas import RowSchema
from raytrain_app.data.layouts.handler import Description, EarlierData, IdleKeys, LayoutHandler
from raytrain_app.data.robot.cameras import CameraDecoder, describe_bad_frames
from raytrain_app.data.robot.chunks import collate_chunks
from raytrain_app.data.robot.comparison import out_of_range_notes
from raytrain_app.data.robot.names import column_widths, read_names
from raytrain_app.data.robot.pooling import align_sources, check_widths, similar_name_warnings
from raytrain_app.data.robot.statistics import describe_robot, keep_robot
from raytrain_app.data.source import PreparedSource, RowRequest
from raytrain_app.errors import JobError
from raytrain_app.utils.storage import Location


class ChunkHandler(LayoutHandler[Chunks]):
    def row_schema(self) -> RowSchema:
        raise JobError("Its `path` names a Python object, and this task reads LeRobot folders. Give a folder.")

    def open_reader(self, source: Source, location: Location) -> Reader:
        return LeRobotReader(location, source)

    def camera_decoders(self, reader: Reader, source: Source) -> dict[CameraDecoder, list[object]]:
        assert isinstance(reader, LeRobotReader), "this handler opened it"
        size = self.layout.image_size
        full_keys = dict.fromkeys(reader.metadata.camera_key(name) for name in source.cameras)
        resize = self.settings.camera_resize
        return {CameraDecoder(reader, key, size, resize): [size, resize] for key in full_keys}

    def complete_source(
        self, prepared: PreparedSource, source: Source, reader: Reader, entry: CacheEntry
    ) -> PreparedSource:
        assert isinstance(reader, LeRobotReader), "this handler opened it"
        fps = reader.metadata.fps
        is_plain = self.layout.as_lerobot
        auto_relative: list[int] | None = [] if is_plain else None
        auto_angles: dict[str, list[int]] | None = {"state": [], "action": []} if is_plain else None
        return replace(
            prepared,
            is_sampled=source.weight != 0,
            texts=reader.texts,
            stride=source.stride,
            frame_sizes=declared_frame_sizes(reader.metadata.cameras),
            hz=None if fps is None else fps / source.stride,
            state_columns=column_widths(reader.metadata, source.state, prepared.width("state")),
            relative=auto_relative if source.relative == "auto" else source.relative,
            angles=auto_angles if source.angles == "auto" else source.angles.model_dump(),
            names=read_names(
                reader.metadata,
                columns={"state": source.state, "action": source.action},
                widths={"state": prepared.width("state"), "action": prepared.width("action")},
            ),
        )

    def idle_source_keys(self, source: PreparedSource) -> IdleKeys:
        return IdleKeys(["columns"], reason="a robot's columns are chosen by `state`, `action` and `cameras`")

    def describe(self, sources: Sequence[PreparedSource], spec: DataSpec, earlier: EarlierData) -> Description:
        """Describes each embodiment, after putting its sources' dimensions in one order."""
        notes: list[Note] = []
        robots = dict(earlier.spec.robots)
        source_by_name = {source.name: source for source in sources}
        embodiments = list(dict.fromkeys(label for source in sources for label in source.labels("embodiment")))
        for name in embodiments:
            earlier_robot = robots.get(name)
            own_sources = [source for source in sources if source.embodiment == name]
            check_widths(name, own_sources, earlier_robot)
            aligned = align_sources(name, own_sources, earlier_robot, is_new_run=earlier.is_new_run, notes=notes)
            source_by_name |= {source.name: source for source in aligned}
            if earlier_robot is not None and not earlier.is_new_run:
                robots[name] = keep_robot(name, aligned, earlier_robot, notes=notes)
            else:
                robots[name] = describe_robot(name, aligned, self.layout, earlier_robot=earlier_robot, notes=notes)
            notes += out_of_range_notes(aligned, robots[name])
        notes += _bad_frame_notes(sources)
        notes += map(Note, similar_name_warnings(embodiments))
        fields = {
            "modes": list(self.layout.modes),
            "columns": chunk_columns(self.layout, list(robots.values())),
            "robots": robots,
            "upright_cameras": any(source.cameras for source in sources),
            "resize": self._described_resize(sources, earlier, notes),
        }
        return Description(spec.model_copy(update=fields), list(source_by_name.values()), notes)

    def _described_resize(
        self, sources: Sequence[PreparedSource], earlier: EarlierData, notes: list[Note]
    ) -> str | None:
        """A run that began without this field stays without, so that its `predict` gives what it gave before."""
        if not any(source.cameras for source in sources):
            return None
        resize = self.settings.camera_resize
        earlier_resize = earlier.spec.resize or "squeeze"
        if "images" in earlier.spec.columns and resize != earlier_resize:
            text = f"The weights learnt on frames with data.resize at {earlier_resize}, and this job has {resize}."
            notes.append(Note(f"{text} Set the earlier value, unless you mean to change it."))
        keeps_earlier = not earlier.is_new_run and resize == earlier_resize
        return earlier.spec.resize if keeps_earlier else resize

    def collate(self, request: RowRequest, spec: DataSpec) -> Batch:
        return collate_chunks(request, self.layout, spec, self.settings.augment, self.transform)

    @property
    def drawn_modes(self) -> Mapping[str, float]:
        return self.layout.modes


def _bad_frame_notes(sources: Sequence[PreparedSource]) -> Iterator[Note]:
    for source in sources:
        for camera, store in source.cameras.items():
            for problem in describe_bad_frames(store):
                yield Note(f"{source.name}, {camera}: {problem}.")
