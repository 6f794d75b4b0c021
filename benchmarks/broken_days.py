"""Ways in which a day of KuaiRand's log can be broken. Each maps (today, yesterday) to rows."""

import numpy as np
import pandas as pd

LABEL = "is_click"
KNOWN = {
    "no clicks": lambda day, _: day.assign(**{LABEL: 0}),
    "labels shifted by 1,000 rows": lambda day, _: day.assign(**{LABEL: np.roll(day[LABEL], 1000)}),
    "labels inverted": lambda day, _: day.assign(**{LABEL: 1 - day[LABEL]}),
    "only the clicked rows": lambda day, _: day[day[LABEL] == 1],
    "each row twice": lambda day, _: pd.concat([day, day]),
    "yesterday's rows in another order": lambda _, last: last.sample(frac=1, random_state=0),
    "user_id null": lambda day, _: day.assign(user_id=None),
    "two columns swapped": lambda day, _: day.assign(user_id=day.video_id, video_id=day.user_id),
}
OTHERS = {
    "cut short after a tenth": lambda day, _: day[: len(day) // 10],
    "duration in seconds, not milliseconds": lambda day, _: day.assign(
        duration_ms=day.duration_ms // 1000
    ),
    "clicks lost for the last third": lambda day, _: day.assign(
        **{LABEL: day[LABEL] * (np.arange(len(day)) < 2 * len(day) / 3)}
    ),
    "a bot makes a third of the rows": lambda day, _: day.assign(
        user_id=np.where(np.arange(len(day)) % 3, day.user_id, 17)
    ),
    "the click leaks into `tab`": lambda day, _: day.assign(tab=day.tab * day[LABEL]),
}
"""Made up after the checks were written."""
