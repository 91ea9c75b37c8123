"""The handler of the `Chunks` layout."""

from collections.abc import Iterator, Mapping, Sequence

from raytrain_app.core.batch import Batch
from raytrain_app.core.notes import Note
from raytrain_app.core.spec import Chunks, DataSpec
from raytrain_app.data.columns import chunk_columns
from raytrain_app.data.layouts.handler import Description, EarlierData, LayoutHandler
from raytrain_app.data.robot.cameras import describe_bad_frames
from raytrain_app.data.robot.chunks import collate_chunks
from raytrain_app.data.robot.comparison import out_of_range_notes
from raytrain_app.data.robot.pooling import align_sources, check_widths, similar_name_warnings
from raytrain_app.data.robot.statistics import describe_robot, keep_robot
from raytrain_app.data.source import PreparedSource, RowRequest


class ChunkHandler(LayoutHandler[Chunks]):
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
        }
        return Description(spec.model_copy(update=fields), list(source_by_name.values()), notes)

    def collate(self, request: RowRequest, spec: DataSpec) -> Batch:
        return collate_chunks(request, self.layout, spec)

    @property
    def drawn_modes(self) -> Mapping[str, float]:
        return self.layout.modes


def _bad_frame_notes(sources: Sequence[PreparedSource]) -> Iterator[Note]:
    for source in sources:
        for camera, store in source.cameras.items():
            for problem in describe_bad_frames(store):
                yield Note(f"{source.name}, {camera}: {problem}.")
