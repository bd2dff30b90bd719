"""What a column's name says about its cells.

A name is compared without its case, spaces and punctuation, so `user_id`, `UserID` and `user.id`
are one name. Where a pattern may follow other words, it has to begin at the start of a word.

The word lists are common names of columns, and cannot be complete. To catch another name, add it.
"""

import re

# Units: the people, devices and groups that may have several episodes.
_PEOPLE = (
    "user|usr|customer|cust|client|visitor|person|individual|member|subscriber|patient|subj|"
    "participant|respondent|student|pupil|learner|player|gamer|employee|worker|driver|rider|"
    "passenger|guest|buyer|shopper|consumer|viewer|reader|listener|recipient|borrower|applicant|"
    "donor|voter|teacher|doctor|physician|clinician|therapist|policyholder|cardholder|caller|"
    "seller|merchant|tenant"
)
# Alone, each of these names a kind of thing as often as one thing: a device may be "mobile".
_KINDS_OR_UNITS = "device|cookie|handset|phone|machine|computer|vehicle|robot|subject|unit|email"
_GROUPS = (
    "household|hh|family|school|classroom|clinic|hospital|village|team|company|organi[sz]ation|"
    "org|firm|employer|account|acct|cluster|community|workspace"
)
# These say that they are a person, a device or a group only with "id" after them.
_ONLY_AS_IDS = (
    "anon|anonymous|distinct|profile|login|install|installation|advertising|lead|class|ward|"
    "practice|cent(?:er|re)|facility|session|browser|terminal|contact|child|people"
)
_ID = "id|ids|uid|uuid|guid|key|hash|no|nr|num|number|code|identifier|token|ref|idx|index|sk|pk"
# Words that may stand beside an id without changing what it is, as in hashed_user_id.
_DISGUISE = "hashed|hash|anon|anonymous|anonymi[sz]ed|pseudo|masked|encrypted|unique|ext|external"
_NOUN = f"(?:{_PEOPLE}|{_KINDS_OR_UNITS}|{_GROUPS})"
_UNIT_ID = re.compile(
    rf"(?!emailid|unitcode)(?:{_NOUN}|{_ONLY_AS_IDS})(?:{_DISGUISE})?(?:{_ID})"
    rf"(?:{_DISGUISE}|{_ID}|str|int)?"
)
_AD_UNIT = re.compile(rf"(?:ad|stockkeeping|content)unit(?:{_ID})")  # items, and not units
_UNIT_WHOLE_NAME = re.compile(
    rf"(?:id|uuid|key)(?:of)?{_NOUN}|(?:{_PEOPLE}|{_GROUPS})(?:name|email|login)|(?:{_DISGUISE})?"
    r"(?:uid|usubjid|mrn|idfa|idfv|gaid|imei|msisdn|ssn|emailaddress|ipaddress|ip|macaddress)"
    r"(?:hash)?"
)
_UNIT_NOUN = re.compile(rf"(?:{_DISGUISE})?{_NOUN}")
_KIND_OR_UNIT = re.compile(_KINDS_OR_UNITS)

# Sampling weights, and the chances of being kept or dropped that give them.
_WEIGHT = "(?:weights?|wt|wgt|wght)"
_SAMPLING = "(?:(?:down|sub|under|neg|negative)?sampl(?:e|ed|ing)|samp)"
_CHANCE = "(?:p|pr|prob|proba|probability|chance|rate|ratio|frac|fraction)"
_SAMPLING_WEIGHT = re.compile(
    rf"(?:{_SAMPLING}|survey|svy|design|row|record|case|obs|observation|instance|example|"
    rf"inclusion|expansion|freq|frequency|poststrat(?:ification)?|raking){_WEIGHT}s?"
    rf"|{_WEIGHT}{_SAMPLING}|{_SAMPLING}(?:factor|interval)|expansionfactor"
)
_WEIGHT_WHOLE_NAME = re.compile(r"weights|[pf]weights?|finalweight|fnlwgt|perwt|wgt")
_DROPPING = re.compile(
    rf"{_CHANCE}(?:of)?drop(?:ped|ping)?|drop(?:ped|ping)?(?:p|prob|proba|probability|chance)"
)
_KEEPING = re.compile(
    rf"(?:{_SAMPLING}|keep|kept|inclusion){_CHANCE}|{_CHANCE}(?:of)?(?:{_SAMPLING}|keep|kept|"
    r"inclusion)"
)

# Counts of the rows that one row stands for.
_ROWS = (
    "(?:rows?|records?|obs|observations?|episodes?|cases?|samples?|users?|duplicates?|dups?|"
    "copies|repeats?|occurrences?)"
)
_ROW_COUNT = re.compile(
    r"n|counts?|cnt|freq|frequency|multiplicity|occurrences|countstar|count1"
    rf"|(?:n|nb|no|num|number|count|cnt|total)(?:of)?(?:rows|records|obs|observations|episodes|"
    rf"cases|samples|users|duplicates|copies|repeats|occurrences)|nrow|{_ROWS}(?:count|cnt)"
)

# The time at which a row was logged.
_STEP_TIME = re.compile(
    r"(?:(?:event|log|logged|start|started|begin|request|decision|action|impression|server|visit|"
    r"session|episode|step|sent|send|served|shown|exposure|assigned|assignment|created|unix|epoch)"
    r"(?:at|on|time|timestamp|ts|date|datetime|dt)|time|timestamp|ts|tstamp|datetime|date|dt|ds|"
    r"when|at)(?:utc|local|s|ms|us|ns|sec|seconds|millis|micros)?"
)
# Dates that belong to a person or to the export, and so do not say when an episode happened.
_OTHER_DATE = re.compile(
    r"birth|born|dob|signup|signedup|regist|join|since|expir|hire|found|first|last|prev|due|"
    r"updated|modified|edited|export|release|(?:account|user|customer)created"
)


def _words(name: str) -> list[str]:
    """Split a name into lower-case words: "userID" and "user.id" both give "user" and "id"."""
    spaced = re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name)
    return re.findall(r"[^\W_]+", spaced.lower())


def _matches(pattern: re.Pattern[str], name: str) -> bool:
    """Return whether a whole name, with its words run together, matches a pattern."""
    return bool(pattern.fullmatch("".join(_words(name))))


def _ends_with(pattern: re.Pattern[str], name: str) -> bool:
    """Return whether the last few words of a name, run together, match a pattern."""
    words = _words(name)
    return any(pattern.fullmatch("".join(words[start:])) for start in range(len(words)))


def is_unit_id(name: str) -> bool:
    """Return whether a name means the id of a person, a device or a group, like `user_id`."""
    is_an_ad = _ends_with(_AD_UNIT, name)
    return (_ends_with(_UNIT_ID, name) and not is_an_ad) or _matches(_UNIT_WHOLE_NAME, name)


def is_unit_noun(name: str) -> bool:
    """Return whether a name is a bare noun such as `user`, which may head ids or kinds."""
    return _matches(_UNIT_NOUN, name)


def is_often_a_kind(name: str) -> bool:
    """Return whether a bare noun often heads a column of kinds, as `device` and `subject` do."""
    return _matches(_KIND_OR_UNIT, name)


def is_sampling_weight(name: str) -> bool:
    """Return whether a name means a sampling weight, or of the chance that gives one."""
    return (
        _ends_with(_SAMPLING_WEIGHT, name)
        or _matches(_WEIGHT_WHOLE_NAME, name)
        or is_chance_of_dropping(name)
        or is_chance_of_keeping(name)
    )


def is_chance_of_dropping(name: str) -> bool:
    """Return whether a name means a row's chance of being left out of the log, as `pdrop` does."""
    return _ends_with(_DROPPING, name)


def is_chance_of_keeping(name: str) -> bool:
    """Return whether a name means a row's chance of being logged, as `sample_rate` does."""
    return _ends_with(_KEEPING, name)


def is_row_count(name: str) -> bool:
    """Return whether a name means the number of rows that a row stands for."""
    return _matches(_ROW_COUNT, name)


def is_step_time(name: str) -> bool:
    """Return whether a name means the time at which a row was logged, as `timestamp` does."""
    return _matches(_STEP_TIME, name)


def is_other_date(name: str) -> bool:
    """Return whether a name means a date such as a birthday, which is not the episode's own."""
    words = _words(name)
    return any(_OTHER_DATE.match("".join(words[start:])) for start in range(len(words)))
