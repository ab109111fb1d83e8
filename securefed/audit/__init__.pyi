# The public names of `securefed.audit`. Type checkers read this file, and so does __init__.py when it runs.
# Only relative imports work here.

from .findings import Finding as Finding
from .findings import Report as Report
from .privacy_checks import audit_privacy as audit_privacy
from .protocol_checks import audit_backend as audit_backend
from .recording import Recording as Recording
from .recording import record as record
