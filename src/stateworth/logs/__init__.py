"""Reading of logs: from files and tables to episodes. The entry point is `reader.read_log`.

A log has one of three layouts. A row is a *transition* (a state and its next state), an *event* (a state,
whose next state is in the episode's next row), or a *path* (all the states of an episode).

A *chunk* is a run of consecutive input rows, and a *partition* is a set of whole episodes. Each is small
enough to hold in memory, so a log of any size is read in the same four steps:

1. `inference` finds the *schema*: the layout, and the column for each *role*, such as the state.
   `roles` lists the usual names of each role, and the checks that an inferred column must pass.
2. `chunks` parses and validates each chunk independently. `vocabulary` merges the labels of all chunks, and
   gives each state and action an integer code.
3. `partitioning` regroups the rows so that all rows of an episode are in one partition.
4. `assembly` sorts each partition, splits it into episodes and links each step to its next state.
   `players` marks the changes of player in a game, and `outcomes` rewards the last step of each episode.
   If `open_episodes` then finds unfinished episodes in a log with no end flag, steps 2 to 4 are repeated.

`pipeline` runs steps 2 and 4 in parallel, and `dataset` is the estimators' interface to the partitions.
If the state consists of feature columns, `features` reads their values after step 4.
"""
