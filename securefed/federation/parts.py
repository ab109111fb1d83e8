"""Into how many parts a long vector is cut, so that memory beyond the inputs and the result stays bounded."""

from dataclasses import replace

from securefed.errors import InputError
from securefed.federation.layout import size_of
from securefed.federation.messages import Question
from securefed.federation.study import Study

PART_BYTES = 2**25
_ROUND_BYTES = 2**30  # the coordinator may have to hold every site's shares
_SHORTEST_PART = 1024
_ENVELOPE_BYTES = 130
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
    backend, sites = study.backend, len(study.sites)
    fixed = sum(backend.upload_bytes(replace(job, length=0)) for job in jobs)
    overhead = fixed + _ENVELOPE_BYTES * len(study.holders)
    # Holders that only unmask get their shares after the last part, so a part should outweigh all sites' shares of it.
    most = max(part_bytes, sites * overhead) if backend.holders_unmask else min(part_bytes, _ROUND_BYTES // sites)
    # Half of what the limit on messages leaves is kept for an estimate that is low.
    most = max(min(most, (study.max_message_bytes - overhead) // 2), 1)
    return max(min(-(-(sum(map(backend.upload_bytes, jobs)) - fixed) // most), values // _SHORTEST_PART), 1)
