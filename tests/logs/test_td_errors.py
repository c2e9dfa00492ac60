"""The table of a log's rows with their TD errors."""

import numpy as np

from stateworth import estimate


def test_td_errors_keep_file_order_and_are_null_for_undetermined_states(read_csv_log):
    log = read_csv_log("episode,step,state,reward,value 1,1,b,2,x 2,0,c,0,y 1,0,a,1,z")
    expected = [("x", 2, 0, 0), ("y", None, 0, None), ("z", 4, 2, -2)]
    table = log.compute_td_errors(np.array([4.0, 2.0, np.nan]), gamma=0.5)
    actual = table.select("value_", "value", "next_value", "td_error").rows()
    assert actual == expected


def test_td_errors_use_same_truncation_mode_as_values():
    log = {
        "episode": [1, 1, 2],
        "state": ["a", "b", "a"],
        "next_state": ["b", "x", "b"],
        "reward": [0, 10, 0],
        "done": [0, 1, 0],
    }
    assert estimate(log, cut_off="end", credit=True).table["td_error"].to_list() == [5, 0, -5]
