"""Into how many parts a long vector is cut, so that memory beyond the inputs and the result stays bounded."""

from securefed.errors import InputError
from securefed.federation.layout import size_of
from securefed.federation.messages import Question
from securefed.federation.study import Study

PART_BYTES = 2**25
_ROUND_BYTES = 2**30  # the coordinator may have to hold every site's shares
_SHORTEST_PART = 1024
_MOST_IN_ONE_MESSAGE = 100_000_000


def count_parts(study: Study, question: Question, part_bytes: int) -> int:
    jobs, values = question.jobs(study), size_of(question.layout)
    if study.messages == 1:
        if values > _MOST_IN_ONE_MESSAGE:
            raise InputError(
                f"{values:,} values are more than the {_MOST_IN_ONE_MESSAGE:,} that this study's messages of "
                "version 1 carry; split them, or agree on a new study"
            )
        return 1
    # Half the limit on messages is left for the envelopes, and for an estimate that is low.
    most = min(part_bytes, study.max_message_bytes // 2)
    if not study.backend.holders_unmask:
        most = min(most, _ROUND_BYTES // len(study.sites))
    return max(min(-(-sum(map(study.backend.upload_bytes, jobs)) // most), values // _SHORTEST_PART), 1)
