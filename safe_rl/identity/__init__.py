"""Which episode is which: permanent identities, splits and the detection of repeats.

`layout` says what an identity holds, `likeness` whether two tables hold the same episodes, and
`repeats` applies that to ledgers and to the files of a folder.
"""

from safe_rl._random import mix as mix
from safe_rl.identity.layout import CONTENT as CONTENT
from safe_rl.identity.layout import LABEL as LABEL
from safe_rl.identity.layout import SOURCE as SOURCE
from safe_rl.identity.layout import UNIT as UNIT
from safe_rl.identity.layout import digest as digest
from safe_rl.identity.layout import join as join
from safe_rl.identity.layout import position as position
from safe_rl.identity.layout import units as units
from safe_rl.identity.repeats import Ledger as Ledger
from safe_rl.identity.repeats import check_apart as check_apart
from safe_rl.identity.repeats import check_distinct as check_distinct
from safe_rl.identity.repeats import check_files as check_files
from safe_rl.identity.repeats import copy_error as copy_error
from safe_rl.identity.repeats import has_repeated_labels as has_repeated_labels
from safe_rl.identity.repeats import merge as merge
from safe_rl.identity.repeats import overlap as overlap
from safe_rl.identity.repeats import share_a_unit as share_a_unit
