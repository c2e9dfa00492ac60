"""Generators of fuzz cases, which mutate valid inputs.

A case is one Python expression, so a failing case is also the code that reproduces the failure.
"""

import json
import re
from collections.abc import Callable
from random import Random
from typing import NamedTuple

from stateworth.cli.commands import COMMANDS

# Replacements for a token of text.
NUMBER_TOKENS = [
    "0", "1", "2", "-1", "0.5", "-0.0", "1e-320", "1e99", "1e308", "-1e308", "1e999", "nan", "inf", "-inf",
    "1_0", "0x1", "٣", "²", "999999999999999999999999999999",
]  # fmt: skip
TOKENS = [*NUMBER_TOKENS, *",:;=|^*()[]{}'\"#%$>~-+. \t\n\r\0\\né\ufeff\udc80", "", "true", "..", "x" * 300]

# Replacements for a Python literal, as source code.
VALUE_EXPRESSIONS = [
    "None", "True", "False", "0", "1", "2", "-1", "0.5", "2**63-1", "2**64", "10**400", "1e308", "-1e308",
    "1e-320", "nan", "inf", "1j", "''", "' '", "'a'", "'0'", "'state'", "'a,a'", "'^.*$'", "'*'", "'\\0'",
    "'\\udc80'", "'~nobody/a.csv'", "'x.'*300", "b'a'", "[]", "()", "{}", "{1}", "[None]", "[[]]",
    "[1, 'a']", "[nan]", "[2, 1]", "['state', 1]", "{'a': 1}", "{0: nan}", "{None: None}", "range(3)",
    "iter([1])", "object()", "(lambda *_: None)", "Path('.')", "np.int8(1)", "np.float32(0.5)", "np.True_",
    "np.array(1)", "np.array([])", "np.ones(3)", "np.ones((2, 2))", "np.array(['a'])", "pl.Series([1, 2])",
    "pl.DataFrame()", "pl.col('state')",
]  # fmt: skip

# Valid inputs to mutate.
METHOD_SPECS = [
    "mc:visits=every,step=1/n", "td:step=0.5*n^-0.6,initial=1", "td:n=4", "td:lambda=0.8,trace=replacing",
    "auto", "td:step=100/(n+99),average=true", "batch-td:initial=0", "td:step=0.1|0.2",
    "sarsa:epsilon=n^-0.5,lambda=0.5", "q-learning:step=0.1,initial=5", "double-q", "mc-control:n=10",
    "expected-sarsa:epsilon=0.1", "dyna-q:planning=5,bonus=0.01,window=3", "q-learning:temperature=1",
    "prioritized-sweeping:planning=2,threshold=0.1", "sarsa:ucb=2", "sarsa:epsilon=0.99^episode",
    "sarsa:features=tiles,tilings=8,tiles=4|8,anneal=true", "mc:features=fourier,order=3", "td:groups=10",
    "td:lambda=0.3,hidden=80",
]  # fmt: skip
PROBLEM_SPECS = [
    "slippery-grid:size=3,slip=0.2", "random-walk:states=5,left_reward=-1", "cliff", "windy:king=true",
    "a.csv", "maximization-bias:actions=3,reward_sd=1", "gym:FrozenLake-v1:desc=SF/HG,success_rate=0.5",
    "~/a.toml", "dyna-maze", "mountain-car", "random-walk:states=9,jump=2", "backgammon",
]  # fmt: skip
SQL_EXPRESSIONS = [
    "reward * 2 + 1",
    "next_state = 'b' AND step > 0",
    "CASE WHEN step IN (1, 2) THEN 1 / reward ELSE NULL END",
    "CAST(step AS INT) % 2",
    "round(pow(reward, 2), 1)",
    "length(substr(state, 1, 2)) BETWEEN 1 AND 2",
    "state LIKE 'a%' OR state ~ 'b'",
    "coalesce(reward, 0) - sum(step)",
    "ARRAY[1, step][1]",
    "DATE '2024-01-01' + INTERVAL '1 day'",
]
GRID_TOML = """\
gamma = 0.9
slip = 0.2
step_reward = -1
map = '''
..G
S#P
'''
policy = '''
>>.
^..
'''
[cells]
G = { reward = 10, terminal = true }
P = { reward = -20, terminal = true }
"""
TRANSITIONS_CSV = """\
state,action,next_state,probability,reward
a,x,b,0.5,1
a,x,,0.5,0
b,x,,1,2
b,y,a,1,-1
"""
POLICY_CSV = """\
state,action,probability
a,x,1
b,x,0.5
b,y,0.5
"""
LOG_CSV = """\
episode,step,state,action,reward,next_state,terminated,weight,propensity
1,0,a,x,1,b,false,1,1
1,1,b,x,2,c,true,1,0.5
2,0,a,x,0,b,false,2,1
2,1,b,y,3,c,true,2,0.5
"""
EVENTS_CSV = """\
case;time;status
1;2024-03-14 15:00;a
1;2024-03-15 09:30;b
2;14.03.2024;a
2;16.03.2024;b
"""
INPUT_FILES = {"model.csv": TRANSITIONS_CSV, "policy.csv": POLICY_CSV, "log.csv": LOG_CSV}
ESTIMATE_KEYWORDS = [
    "", "credit=True", "by_action=True", "method='td'", "history=1", "by='weight'", "cut_off='drop'",
    "horizon=2", "removal=True", "versus='weight'", "player='action'", "outcome='weight'",
    "where='step < 2'", "complete='terminated'", "cluster='weight'", "duplicates='drop'",
]  # fmt: skip
VALID_ARGUMENTS_BY_COMMAND = {
    "solve": {"problem": "'model.csv'"},
    "simulate": {"problem": "'model.csv'", "episodes": "2"},
    "compare": {"problem": "'model.csv'", "methods": "'td'", "runs": "2", "episodes": "2"},
    "train": {"problem": "'model.csv'", "episodes": "2"},
    "estimate": {"log": "'log.csv'"},
    "improve": {"log": "'log.csv'"},
    "predict": {"model": "'model.npz'", "rows": "'log.csv'"},
}
CALLS_BY_MODEL_KIND = {
    "features": ["predict({'step': [0, 1], 'state': ['a', 'b']})"],
    "linear": ["act([-0.5, 0.01])", "predict([[-0.5, 0.01]])", "predict({'x': [0.1], 'v': [0.0]})"],
    "tic-tac-toe": [
        "predict({'state': ['X...O....'], 'id': [1]})",
        "act('X...O....', search=0)",
        "rank_moves('XO.......', search=1)",
    ],
    "backgammon": [
        f"predict([[{[0] * 24 + [1]}, {[2] + [0] * 24}]])",
        "act('4HPwATDgc/ABMA', (3, 1))",
        "rank_moves('4HPwATDgc/ABMA', '65', search=0)",
    ],
}
COMMAND_LINE_TOKENS = [
    *NUMBER_TOKENS, *INPUT_FILES, "model.npz",
    "", "-", "--", "a", "state", "optimal", "td", "~nobody/a.toml", "é\udc80", "^.*$",
]  # fmt: skip

# A quoted word or a number that is not a dictionary key.
LITERAL_PATTERN = re.compile(r"('\w*'|(?<![\w.])-?\d[\d.]*+)(?!:)")
NUMBER_REPLACEMENT_PROBABILITY = 0.7
POSITIONAL_MUTATION_PROBABILITY = 0.3


def mutate_text(rng, text, max_mutation_count=3):
    """Return `text` with a few tokens replaced, inserted, duplicated or deleted."""
    tokens = re.findall(r"[\w.]+|\W", text)
    for _ in range(rng.randint(1, max_mutation_count)):
        index = rng.randrange(len(tokens))
        if tokens[index][:1].isdigit() and rng.random() < NUMBER_REPLACEMENT_PROBABILITY:
            tokens[index] = rng.choice(NUMBER_TOKENS)
        else:
            prefix = rng.choice(["", tokens[index]])
            token_pool = rng.choice([TOKENS, tokens])
            tokens[index] = prefix + rng.choice(token_pool)
    return "".join(tokens).replace("://", ":")  # A case must never contain a URL.


def mutate_literal(rng, source):
    """Return the Python code `source` with one literal replaced by a value of any type."""
    match = rng.choice(list(LITERAL_PATTERN.finditer(source)))
    return source[: match.start()] + rng.choice(VALUE_EXPRESSIONS) + source[match.end() :]


def generate_method_case(rng):
    return f"sw.method({mutate_text(rng, rng.choice(METHOD_SPECS))!r})"


def generate_problem_case(rng):
    return f"sw.problem({mutate_text(rng, rng.choice(PROBLEM_SPECS))!r})"


def generate_grid_case(rng):
    return f"sw.problem(write_file('a.toml', {mutate_text(rng, GRID_TOML)!r}))"


def generate_transitions_case(rng):
    return f"sw.solve(write_file('a.csv', {mutate_text(rng, TRANSITIONS_CSV, 2)!r}))"


def generate_arrays_case(rng):
    valid_arguments = [
        "([[0, 1], [0.5, 0.5]], [10, -1]), start=0, gamma=0.9",
        "P=[[[0.5, 0.5]], [[0, 1]]], R=[[1], [0]], terminal=[1], policy=[0, 0]",
        "{'P': [[1]], 'R': 1, 'start': [1]}",
        "{0: {'a': [(1, 1, 2, False)]}, 1: [[(1, 1, 0, True)]]}, start={0: 1}",
        "{'state': ['a'], 'next_state': ['b'], 'probability': [1], 'reward': [2]}",
        "'slippery-grid', size=2, slip=0.5, time_limit=3",
    ]
    return f"sw.problem({mutate_literal(rng, rng.choice(valid_arguments))})"


def generate_policy_case(rng):
    valid_policies = [
        "{'a': 'x', 'b': {'x': 0.5, 'y': 0.5}}",
        "{'state': ['a', 'b'], 'action': ['x', 'y']}",
        "0",
    ]
    policy_object = mutate_literal(rng, rng.choice(valid_policies))
    policy_file = f"write_file('a.csv', {mutate_text(rng, POLICY_CSV)!r})"
    policy = rng.choice([policy_object, policy_file])
    templates = [
        "sw.solve('model.csv', policy={})",
        "sw.estimate('log.csv', policy={})",
        "sw.Policy.load({})",
    ]
    return rng.choice(templates).format(policy)


def generate_paths_case(rng):
    path = mutate_text(rng, "a > b -> a → c", 4)
    text = f'path,converted,count\n"{path}",1,2\nb,0,1\n'
    return f"sw.estimate(write_file('a.csv', {text!r}))"


def generate_log_case(rng):
    header, *rows = (line.split(",") for line in LOG_CSV.splitlines())
    records = [dict(zip(header, row, strict=True)) for row in rows]
    records = [record | {"reward": 1, "step": int(record["step"])} for record in records]
    csv_keywords = rng.choice(ESTIMATE_KEYWORDS)
    file_name, text, keywords = rng.choice(
        [
            ("a.csv", LOG_CSV, csv_keywords),
            ("a.csv", EVENTS_CSV, "elapsed='days'"),
            (
                "a.csv",
                EVENTS_CSV,
                f"elapsed='days', complete='false', as_of={mutate_text(rng, '2024-04-01', 1)!r}",
            ),
            ("a.csv", EVENTS_CSV, "reward=1, complete=\"status = 'b'\""),
            ("a.csv", "path,total_conversions,total_null\na > b,1,2\nb,0,3\n", "removal=True"),
            ("a.json", json.dumps(records), ""),
            ("a.jsonl", "\n".join(map(json.dumps, records)), ""),
        ]
    )
    return f"sw.estimate(write_file({file_name!r}, {mutate_text(rng, text, 2)!r}), {keywords})"


def generate_prediction_case(rng):
    """Apply an estimate, directly or through a model file, to mutated rows."""
    estimate = f"sw.estimate('log.csv', {rng.choice(ESTIMATE_KEYWORDS)})"
    model = rng.choice([estimate, f"save_and_load({estimate})"])
    file = f"write_file('a.csv', {mutate_text(rng, LOG_CSV)!r})"
    table = mutate_literal(
        rng, "{'episode': [1, 1], 'step': [0, 1], 'state': ['a', 'b'], 'action': ['x', 'y']}"
    )
    return f"sw.predict({model}, {rng.choice([file, table])})"


def generate_log_problem_case(rng):
    file = f"write_file('a.csv', {mutate_text(rng, LOG_CSV, 2)!r})"
    return f"sw.solve(save_and_load(sw.estimate({file}, {rng.choice(ESTIMATE_KEYWORDS)})))"


def generate_damaged_file(rng, name):
    """Return an expression for a copy of the file `name`, with one byte or one header value replaced."""
    header_values = [None, True, -1, 2, 0.5, "", "a", "state", [], ["a"], [None], {}, {"a": 1}]
    return rng.choice(
        [
            f"replace_byte({name}, {rng.random()}, {rng.randrange(256)})",
            f"replace_header_value({name}, {rng.random()}, {rng.choice(header_values)!r})",
        ]
    )


def generate_model_file_case(rng):
    file = generate_damaged_file(rng, "'model.npz'")
    return rng.choice(["repr(sw.load({}))", "sw.predict({}, 'log.csv')", "sw.problem({})"]).format(file)


def generate_trained_model_case(rng):
    """Use a trained model with a damaged file or with a mutated argument."""
    kind = rng.choice(list(CALLS_BY_MODEL_KIND))
    call, file = rng.choice(CALLS_BY_MODEL_KIND[kind]), f"ensure_model_file({kind!r})"
    mutation = rng.choice(["file", "literal", "text"])
    if mutation == "file":
        file = generate_damaged_file(rng, file)
    elif mutation == "text" and (texts := re.findall(r"'([^']+)'", call)):
        text = rng.choice(texts)
        call = call.replace(repr(text), repr(mutate_text(rng, text, 1)))
    else:
        call = mutate_literal(rng, call)
    return f"repr(sw.load({file}).{call})"


def generate_features_case(rng):
    file = f"write_file('a.csv', {mutate_text(rng, LOG_CSV, 2)!r})"
    return f"repr(sw.estimate({file}, 'mc', features='step,state,propensity', next_state=''))"


def generate_definition_case(rng):
    """Define a game, or a problem from a Python function, with one invalid argument."""
    valid_calls = [
        "sw.Game(name='a', start=[3], list_afterstates=lambda s, d, a: None, get_result=lambda s: None, "
        "rolls=[1, 2], outcomes=(-1, 1), epsilon=0.1, step=0.1, episodes=2, hidden=0, max_moves=9)",
        "sw.problem(lambda s, a: [(1, 'end', 2, True)], start=0, actions=['x', 'y'], gamma=0.9)",
        "sw.problem(lambda s, a: (s, -1.0, True), start=[0.5], actions=2, bounds=[(0, 1)], time_limit=3)",
    ]
    return mutate_literal(rng, rng.choice(valid_calls))


def generate_expression_case(rng):
    keyword = rng.choice(["reward", "terminated", "weight"])
    return f"sw.estimate('log.csv', {keyword}={mutate_text(rng, rng.choice(SQL_EXPRESSIONS), 2)!r})"


def get_fuzzed_options(command):
    """Return the options of `command`, without the scheduler, which would open a network connection."""
    return [
        option
        for option in (*COMMANDS[command].options, *COMMANDS[command].common_options)
        if option != "scheduler"
    ]


def generate_keywords_case(rng):
    command = rng.choice(list(VALID_ARGUMENTS_BY_COMMAND))
    command_line_only = ["output", "format", "overall"]
    without_effect = {"solve": ["seed", "workers"], "train": ["workers"]}.get(command, [])
    options = [name for name in get_fuzzed_options(command) if name not in command_line_only + without_effect]
    keyword = rng.choice([*COMMANDS[command].arguments, *options])
    arguments = VALID_ARGUMENTS_BY_COMMAND[command] | {keyword: rng.choice(VALUE_EXPRESSIONS)}
    return f"repr(sw.{command}({', '.join(f'{name}={value}' for name, value in arguments.items())}))"


def generate_learner_case(rng):
    valid_calls = [
        "sw.TD(step=0.1, initial=0, n=1, average=0, label='a').learner(0.9).update('a', 1, 'b', 0, 0)",
        "sw.TD(lambda_=0.5, trace='replacing', initial={'a': 1}).learner(gamma=1).value('a')",
        "sw.MonteCarlo(visits='every', step=0.1).learner(1).update('a', 1, 'b', 1)",
        "sw.QLearning(epsilon=0.1).learner(1, actions=2, seed=0).update('a', 0, 1, 'b', 0, 0)",
        "sw.Sarsa(n=2).learner(1, actions=['x', 'y']).act('a', 1)",
        "sw.returns([1, 2], 0.9), sw.td_errors([1], [0, 0], 1), sw.method('td')",
    ]
    return mutate_literal(rng, rng.choice(valid_calls))


def generate_command_case(rng):
    command = rng.choice(list(VALID_ARGUMENTS_BY_COMMAND))
    tokens = [command]
    for keyword, literal in VALID_ARGUMENTS_BY_COMMAND[command].items():
        if keyword not in COMMANDS[command].arguments:
            tokens.append("--method" if keyword == "methods" else f"--{keyword}")
        tokens.append(literal.strip("'"))
    for option in rng.sample(get_fuzzed_options(command), rng.randint(1, 2)):
        tokens.append("--" + option.replace("_", "-"))
        value = rng.choice(COMMAND_LINE_TOKENS)
        if rng.choice([False, True, True, True]):  # One option in four gets no value.
            tokens.append(value)
    if rng.random() < POSITIONAL_MUTATION_PROBABILITY:
        tokens[rng.randrange(2)] = rng.choice(COMMAND_LINE_TOKENS)  # The subcommand or its argument.
    return f"run_command({tokens!r})"


class Category(NamedTuple):
    generate_case: Callable[[Random], str]
    weight: float  # The relative frequency, which is higher for cases that run faster.
    is_slow_to_start: bool = False  # Whether the first cases compile many kernels or train models.


CATEGORIES = {
    "method": Category(generate_method_case, 52),
    "problem": Category(generate_problem_case, 12),
    "grid": Category(generate_grid_case, 14),
    "arrays": Category(generate_arrays_case, 5),
    "learner": Category(generate_learner_case, 8),
    "transitions": Category(generate_transitions_case, 1.5),
    "policy": Category(generate_policy_case, 1),
    "paths": Category(generate_paths_case, 0.5),
    "log": Category(generate_log_case, 1.5),
    "prediction": Category(generate_prediction_case, 0.5),
    "log-problem": Category(generate_log_problem_case, 0.3),
    "model-file": Category(generate_model_file_case, 1.5),
    "definition": Category(generate_definition_case, 4),
    "trained-model": Category(generate_trained_model_case, 4, is_slow_to_start=True),
    "features": Category(generate_features_case, 0.05, is_slow_to_start=True),
    "expression": Category(generate_expression_case, 1.5),
    "keywords": Category(generate_keywords_case, 2),
    "command": Category(generate_command_case, 1),
}
