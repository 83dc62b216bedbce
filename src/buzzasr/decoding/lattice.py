"""The backpointers of a CTC beam search, from which the best text and its alternatives are traced."""

from collections.abc import Iterator, Sequence
from itertools import accumulate

import numpy as np

from buzzasr.utils.arrays import Floats, Ints

# Most recombined paths repeat the text of another, with other frames.
_MAX_TRACED_PATHS = 300


class Lattice:
    """The tokens of each frame, for `clip_count` clips. The last frame must have one token for each clip, in order."""

    def __init__(self, clip_count: int) -> None:
        # Tokens are numbered across frames. The first ones are the roots, before the first frame.
        self._clip_count = clip_count
        self._frame_offsets = [0, clip_count]
        self._parents: list[Ints] = [np.arange(clip_count)]
        self._labels: list[Ints] = [np.zeros(clip_count, np.int64)]
        no_paths = np.zeros(0, np.int64)
        self._recombined_paths: list[tuple[Ints, Ints, Ints, Floats]] = [(no_paths, no_paths, no_paths, np.zeros(0))]

    def add_frame(self, parents: Ints, labels: Ints) -> None:
        """Add tokens that follow `parents`, which index the previous frame, and emit `labels`."""
        self._parents.append(parents + self._frame_offsets[-2])
        self._labels.append(labels)
        self._frame_offsets.append(self._frame_offsets[-1] + len(parents))

    def add_recombined_paths(self, survivors: Ints, parents: Ints, labels: Ints, score_gaps: Floats) -> None:
        """Add tokens that lost by `score_gaps` to `survivors`, which index the last frame."""
        parent_offset, survivor_offset, _ = self._frame_offsets[-3:]
        self._recombined_paths.append((survivors + survivor_offset, parents + parent_offset, labels, score_gaps))

    def extract_texts(self, label_texts: Sequence[str]) -> list[Iterator[str]]:
        """Return each clip's best text, followed by those that differ from it in one recombined path."""
        parents = np.concatenate(self._parents)
        labels = np.concatenate(self._labels)
        best_paths = np.empty((len(self._parents), self._clip_count), np.int64)
        best_paths[-1] = np.arange(*self._frame_offsets[-2:])
        for frame in range(len(best_paths) - 1, 0, -1):
            best_paths[frame - 1] = parents[best_paths[frame]]

        def generate_texts(best_path: list[int], recombined_paths: Ints) -> Iterator[str]:
            frame_texts = [label_texts[label] for label in labels[best_path].tolist()]
            best_text = "".join(frame_texts)
            yield best_text
            end_offsets = list(accumulate(map(len, frame_texts)))
            texts = {best_text}
            for frame, token, label in recombined_paths[:_MAX_TRACED_PATHS].tolist():
                suffix = label_texts[label] + best_text[end_offsets[frame] :]
                frame -= 1
                while token != best_path[frame]:
                    suffix = label_texts[labels.item(token)] + suffix
                    token = parents.item(token)
                    frame -= 1
                text = best_text[: end_offsets[frame]] + suffix
                if text not in texts:
                    texts.add(text)
                    yield text

        return list(map(generate_texts, best_paths.T.tolist(), self._find_recombined_paths(best_paths), strict=True))

    def _find_recombined_paths(self, best_paths: Ints) -> list[Ints]:
        """Return each clip's paths that join its best one, the best first, as rows of frame, parent and label."""
        survivors, parents, labels, score_gaps = map(np.concatenate, zip(*self._recombined_paths, strict=True))
        cells = np.full(self._frame_offsets[-1], -1, np.int32)
        cells[best_paths.ravel()] = np.arange(best_paths.size)
        [indices] = (cells[survivors] >= 0).nonzero()
        frames, clip_indices = np.divmod(cells[survivors[indices]], self._clip_count)
        order = np.lexsort((score_gaps[indices], clip_indices))
        rows = np.stack([frames, parents[indices], labels[indices]], axis=1)[order]
        return np.split(rows, clip_indices[order].searchsorted(np.arange(1, self._clip_count)))
