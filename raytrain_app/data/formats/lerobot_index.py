"""Finds the files that hold each episode's rows.

The list of episodes says which episodes there are. Where it puts them is only a first guess, because converting,
merging and resuming a recording all leave it stale. The `episode_index` and `frame_index` columns settle the matter.
"""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from raytrain_app.data.findings import Finding
from raytrain_app.data.formats.lerobot_meta import Episode, Metadata
from raytrain_app.data.formats.lerobot_paths import files_fitting, visible_files
from raytrain_app.data.formats.lerobot_rows import group_rows, index_column, order_by_frame, read_table
from raytrain_app.errors import JobError, format_list
from raytrain_app.utils.storage import Location

_THREADS = 16
_MAX_LISTED = 8

# Each of these is completed with the numbers of the episodes that it applies to.
_MOVED = "The list of episodes names no file or the wrong one for episodes {}. Their rows were found in the data files."
_SPLIT = "Episodes {} are each spread over several files. Their rows are joined in order of frame."
_COPIED = (
    "Episodes {} also have rows in other files, which are not used. The copy that fits the list of episodes best is. "
    "Delete the wrong copies, or leave those episodes out with `episodes`."
)
_SHORT = (
    "Episodes {} have fewer rows than the list of episodes declares, and are used as they are. Unless they were "
    "trimmed, download the data again or leave them out with `episodes`."
)
_LONG = "Episodes {} have more rows than the list of episodes declares. All their rows are used."
_EMPTY = "Episodes {} are listed, but have no rows. Download them again, or leave them out with `episodes`."
_RENUMBERED = (
    "The files of episodes {} have another number in their episode_index column than in their names. Instructions and "
    "videos go by the names. If that is wrong, rename the files or leave them out with `episodes`."
)
_UNLISTED = (
    "Episodes {} are in the data files but not in the list of episodes, so they are not used. "
    "Name the episodes to use in `episodes`, with or without these."
)
_CORRECTED = "Episodes {} get their rows from other files than the one that the list of episodes names."


class Piece(NamedTuple):
    """The rows that one episode has in one file."""

    file: Location
    row_count: int
    # The range of its `frame_index`, or else of its `index`. It is None if the file has neither.
    frames: range | None
    # If this is false, the whole file is this episode.
    shares_file: bool
    is_renumbered: bool = False


class FoundEpisode(NamedTuple):
    episode: Episode
    # They are in order of frame.
    pieces: list[Piece]

    @property
    def row_count(self) -> int:
        return sum(piece.row_count for piece in self.pieces)


@dataclass
class EpisodeIndex:
    """Where the rows of the chosen episodes are."""

    found: list[FoundEpisode] = field(default_factory=list)
    # For each episode whose rows are missing or unreadable, a message that says so.
    errors: dict[int, str] = field(default_factory=dict)
    findings: list[Finding] = field(default_factory=list)


class EpisodeFinder:
    """Finds the episodes with some numbers, or all of them for None. The constructor only lists the files."""

    def __init__(self, metadata: Metadata, numbers: Sequence[int] | None) -> None:
        self._metadata = metadata
        self._numbers = None if numbers is None else set(numbers)
        self._listed = {episode.number: episode for episode in metadata.episodes}
        self.listed_episodes = [episode for episode in metadata.episodes if self._is_chosen(episode.number)]
        self.needs_unlisted_episodes = not self._listed or not set(numbers or ()) <= set(self._listed)

        self._number_by_file = files_fitting(metadata.root, metadata.data_template)
        other_files = [file for file in visible_files(metadata.root / "data") if file.name.endswith(".parquet")]
        self._listed_files = list(dict.fromkeys(episode.file for episode in self.listed_episodes if episode.file))
        # The rows come from some of these files.
        self.files = list(dict.fromkeys([*self._listed_files, *self._number_by_file, *other_files]))
        self._owners: dict[Location | None, list[int]] = defaultdict(list)
        for episode in metadata.episodes:
            self._owners[episode.file].append(episode.number)
        if metadata.version != "v3.0":
            self.files = [file for file in self.files if any(map(self._is_chosen, self._owners.get(file, [-1])))]

        self._pieces: dict[int, list[Piece]] = defaultdict(list)
        self._file_errors: dict[Location, str] = {}
        self._numbers_by_doubt: dict[str, list[int]] = defaultdict(list)

    def _is_chosen(self, number: int) -> bool:
        """A file that no episode names has the number -1, since it may hold any."""
        return self._numbers is None or number in self._numbers or number == -1

    def find(self) -> EpisodeIndex:
        """Reads the index columns of the files. Call it once."""
        self._scan(self._listed_files)
        is_list_right = not self.needs_unlisted_episodes and all(map(self._is_as_listed, self.listed_episodes))
        if self._numbers is None or not is_list_right:
            scanned_files = set(self._listed_files)
            self._scan([file for file in self.files if file not in scanned_files])

        index = EpisodeIndex()
        for episode in sorted([*self.listed_episodes, *self._unlisted_episodes()], key=lambda each: each.number):
            pieces = self._choose_pieces(episode)
            if pieces:
                index.found.append(FoundEpisode(episode, pieces))
                self._note_doubts(index.found[-1])
            elif error := self._explain_absence(episode):
                index.errors[episode.number] = error
            else:
                self._numbers_by_doubt[_EMPTY].append(episode.number)
        index.findings = self._findings(index)
        return index

    def _is_as_listed(self, episode: Episode) -> bool:
        pieces = self._pieces.get(episode.number, [])
        return any(piece.file == episode.file and piece.row_count == episode.declared_length for piece in pieces)

    def _scan(self, files: Iterable[Location]) -> None:
        with ThreadPoolExecutor(_THREADS) as pool:
            futures = {file: pool.submit(self._read_pieces, file) for file in files}
        for file, future in futures.items():
            try:
                for number, piece in future.result().items():
                    self._pieces[number].append(piece)
            except JobError as error:
                self._file_errors[file] = str(error)

    def _read_pieces(self, file: Location) -> dict[int, Piece]:
        table = read_table(file, ["episode_index", "frame_index", "index"])
        frames = None
        if "frame_index" in table.column_names:
            frames = index_column(file, table, "frame_index")
        elif "index" in table.column_names:
            with suppress(JobError):
                frames = index_column(file, table, "index")

        # Before v3.0, a file's name says which episode it is, and its episode_index column is often stale.
        owners = self._owners.get(file, [])
        named_number = owners[0] if len(owners) == 1 else None
        if not owners and self._metadata.version != "v3.0" and "episode" in self._metadata.data_template:
            named_number = self._number_by_file.get(file)
        rows_by_number = {}
        try:
            if "episode_index" not in table.column_names:
                raise JobError(f"{file} has no episode_index column to tell its episodes apart. Write it again.")
            rows_by_number = group_rows(index_column(file, table, "episode_index"))
            frames_restart = frames is not None and len(np.unique(frames)) < len(frames)
            holds_several = len(rows_by_number) > 1 and frames_restart
            shares_file = self._metadata.version == "v3.0" or named_number is None or holds_several
        except JobError:
            if named_number is None:
                raise
            shares_file = False
        is_renumbered = False
        if named_number is not None and not shares_file:
            is_renumbered = bool(rows_by_number) and named_number not in rows_by_number
            rows_by_number = {named_number: np.arange(len(table))}

        pieces = {}
        for number, rows in rows_by_number.items():
            if "frame_index" in table.column_names and frames is not None:
                declared_length = self._listed.get(number, Episode(number)).declared_length
                rows = rows[order_by_frame(frames[rows], declared_length)]
            if len(rows):
                frame_range = None if frames is None else range(frames[rows].min(), frames[rows].max() + 1)
                pieces[number] = Piece(file, len(rows), frame_range, shares_file, is_renumbered=is_renumbered)
        return pieces

    def _candidates(self, episode: Episode) -> list[Piece]:
        """Returns an episode's pieces, the likeliest first. A file with a stray name is only a last resort."""
        pieces = self._pieces.get(episode.number, [])
        regular_pieces = [piece for piece in pieces if piece.file in self._number_by_file or piece.file == episode.file]
        if regular_pieces or not self._number_by_file:
            pieces = regular_pieces or pieces
        else:
            pieces = [piece for piece in pieces if piece.row_count == episode.declared_length]
        return sorted(
            pieces, key=lambda piece: (piece.row_count != episode.declared_length, piece.file != episode.file)
        )

    def _unlisted_episodes(self) -> list[Episode]:
        """Returns the chosen episodes that only the data files know of. Their indices follow the listed episodes'."""
        episodes = []
        first_index = sum(episode.declared_length for episode in self._metadata.episodes)
        for number in sorted((set(self._pieces) | (self._numbers or set())) - set(self._listed)):
            episode = Episode(number, first_index=first_index)
            pieces = self._choose_pieces(episode)
            first_index += sum(piece.row_count for piece in pieces)
            if self._numbers is not None:
                episodes += [episode] if number in self._numbers else []
            elif pieces and self._listed:
                self._numbers_by_doubt[_UNLISTED].append(number)
            elif pieces:
                episodes.append(episode)
        return episodes

    def _choose_pieces(self, episode: Episode) -> list[Piece]:
        """Returns the likeliest piece, with any others that continue it if it is not the whole episode."""
        candidates = self._candidates(episode)
        if not candidates or candidates[0].row_count == episode.declared_length:
            return candidates[:1]
        frame_ranges = {piece: piece.frames for piece in candidates if piece.frames is not None}
        if len(frame_ranges) < len(candidates):
            adds_up = sum(piece.row_count for piece in candidates) == episode.declared_length
            return sorted(candidates, key=lambda piece: piece.file.path) if adds_up else candidates[:1]
        chosen: dict[Piece, range] = {}
        for piece, frames in frame_ranges.items():
            if all(frames.stop <= other.start or other.stop <= frames.start for other in chosen.values()):
                chosen[piece] = frames
        return sorted(chosen, key=lambda piece: chosen[piece].start)

    def _note_doubts(self, found: FoundEpisode) -> None:
        episode = found.episode
        is_listed = episode.number in self._listed
        applies = {
            _MOVED: is_listed and all(piece.file != episode.file for piece in found.pieces),
            _SPLIT: len(found.pieces) > 1,
            _COPIED: len(self._candidates(episode)) > len(found.pieces),
            _SHORT: found.row_count < episode.declared_length,
            _LONG: found.row_count > episode.declared_length > 0,
            _RENUMBERED: any(piece.is_renumbered for piece in found.pieces),
        }
        for doubt in filter(applies.get, applies):
            self._numbers_by_doubt[doubt].append(episode.number)

    def _explain_absence(self, episode: Episode) -> str | None:
        """Returns why an episode has no rows, or None if it may simply be empty."""
        root = self._metadata.root
        if episode.file in self._file_errors:
            return self._file_errors[episode.file]
        if episode.number not in self._listed:
            known_numbers = sorted({*self._listed, *self._pieces})
            hint = f"numbers from {known_numbers[0]} to {known_numbers[-1]}" if known_numbers else "null"
            return f"{root} has no episode {episode.number}. Set `episodes` to {hint}."
        if episode.declared_length and self._metadata.version == "v3.0":
            unreadable = "".join(f" {error}" for error in list(self._file_errors.values())[:1])
            return f"{root} lacks episode {episode.number}. Download it again, or set `episodes`.{unreadable}"
        return None

    def _findings(self, index: EpisodeIndex) -> list[Finding]:
        findings = []
        if not self._listed:
            findings += self._findings_without_list(index)
        for doubt, numbers in self._numbers_by_doubt.items():
            findings.append(Finding(doubt.format(format_list(numbers, _MAX_LISTED))))
        reported_errors = set(index.errors.values())
        for file, error in self._file_errors.items():
            if file in self._number_by_file and error not in reported_errors:
                findings.append(Finding(f"A data file is left out. {error}"))
        if corrected := self._corrected_numbers(index):
            findings.append(Finding(_CORRECTED.format(format_list(corrected, _MAX_LISTED)), is_correction=True))
        return findings

    def _findings_without_list(self, index: EpisodeIndex) -> list[Finding]:
        text = "meta/ lists no episodes, so they were found in the data files."
        declared_total = self._metadata.info.get("total_episodes")
        if self._numbers is None and declared_total is not None and str(declared_total) != str(len(index.found)):
            text += f" There are {len(index.found)}, and info.json declares {declared_total}: is the download complete?"
        return [Finding(text)]

    def _corrected_numbers(self, index: EpisodeIndex) -> list[int]:
        """Format version 1 read each episode from its listed file alone, and stopped if it was not there."""
        numbers = []
        for episode, pieces in index.found:
            is_in_listed_file = any(piece.file == episode.file for piece in self._pieces[episode.number])
            may_be_empty = self._metadata.version != "v3.0" or not episode.declared_length
            if episode.file is None or episode.file in self._file_errors or not (is_in_listed_file or may_be_empty):
                return []
            if [piece.file for piece in pieces] != [episode.file]:
                numbers.append(episode.number)
        return numbers
