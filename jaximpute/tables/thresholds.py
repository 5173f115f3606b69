"""The named thresholds that decide how a file or a table is interpreted, with their reasons.

Limits on size and work are in `jaximpute.tables.limits`.
"""

# Files

# The header is searched for in this many records. Long instrument preambles have about 200 lines.
MAX_HEADING_LENGTH = 400

# Column types are inferred from this many records at the start of a file, as many at its end, and
# as many in between. The body then outvotes a preamble or a footer of any length.
SAMPLE_SIZE = 32

# A column of a sheet with fewer numbers or times is a note. A series needs a gap's two neighbours
# and one more observation to hold out.
MIN_SERIES_LENGTH = 3

# Below a blank row, up to this many unlabelled rows may be typed statistics, not observations:
# a sum, a mean, a standard deviation, a minimum and a maximum.
MAX_SUMMARY_LENGTH = 5

# A cell formatted as a time of day holds a date if its value exceeds this many days. That is 27
# years as a duration, and the year 1927 as a date.
MAX_DURATION_DAYS = 10_000

# Evidence

# A property describes a column, or a file's lines, if more than this fraction has it. A simple
# majority tolerates titles, notes and gaps, and two conflicting properties cannot both reach it.
MAJORITY = 0.5
# The one-sided level of the paired sign test. At 0.05 it needs at least five pairs.
SIGNIFICANCE = 0.05
# A pattern in the gaps must be less probable than this by chance, since many columns are tested.
MAX_CHANCE_PROBABILITY = 1e-4
# A property of this fraction of the rows is the rule. Real tables have a few exceptions.
DOMINANT_FRACTION = 0.8
# Fewer observations than this can be whole, few-valued or equal to a calendar field by chance.
MIN_OBSERVATIONS = 20
# Fewer distinct values than this are a set of codes, and have no spread or trend to measure.
MIN_DISTINCT_VALUES = 5

# Time

# Bare integers in this range can be years. It excludes air pressure in hPa.
YEAR_RANGE = (1500, 2200)
# Steps that differ by less than this fraction are equal, as February and March are.
STEP_TOLERANCE = 0.15
# A timestamp within this fraction of a step from the grid is on it: loggers' clocks jitter.
JITTER = 0.05
# A date format loses to another under which the same rows span this many times fewer steps.
FORMAT_SPAN_RATIO = 2
# A weekday or an hour is closed once this many gaps cross it. Two can be a coincidence.
MIN_CLOSURES = 3
# Only a gap of this many seconds can be a night. A shorter one is a recurring logger fault.
MIN_NIGHT_SECONDS = 6 * 3600
# A fitted model rejects a table whose step differs by this factor, if both are regular, and by
# the second factor otherwise, since the median of irregular steps varies between tables.
MAX_STEP_RATIOS = (1.5, 10)

# Subjects

# A label that is not a key names subjects if it reduces the held-out error to this fraction. A
# state, such as the weather, reduces the error too, but seldom so far.
SUBJECT_ERROR_RATIO = 0.2

# Roles and kinds

# A column that is observed in less than this fraction of the rows may record events.
SPARSE_FRACTION = 0.1
# Unrelated integers of this many digits are identifiers. Shorter ones are often prices or counts.
MIN_IDENTIFIER_DIGITS = 7
# A state has at most this many levels unless the user names it: each level is one channel.
MAX_LEVELS = 16
# The levels of a state are complete if at most this fraction of held-out values is a new level.
MAX_UNSEEN_LEVEL_RATE = 0.02
# Circular interpolation must reduce the error to this fraction. Any jump favours it slightly.
ANGLE_ERROR_RATIO = 0.5
# A cumulative column was reset if it fell below this fraction of its value. Less is a correction.
RESET_FRACTION = 0.5
# A total rises this many times for each correction. Prices and economic indices fall more often.
MIN_RISES_PER_CORRECTION = 40
# A minimum or maximum is a physical limit if it holds at least this fraction of the observations.
MIN_LIMIT_FRACTION = 0.005

# Outliers

# A single value is a sentinel if it is this many large steps of the column from all others. The
# distance is divided among repeated values, and is at least the spread of the column.
SENTINEL_DISTANCE = 3
# An isolated value this many times the bulk's range from the median is a spike. Floods are closer.
SPIKE_DISTANCE = 50
# A run of equal values is reported if its probability is below this, since tables have many runs.
STUCK_PROBABILITY = 1e-6
# This many consecutive values show how widely a column spreads.
SPREAD_WINDOW = 30
# Values that spread this many times as widely as all the fitted ones are in other units.
MAX_SPREAD_RATIO = 8
